#include "hashbag/store/lookup.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

size_t cost(const Lookup::Output& output) {
  return (size_t{output.id_count} + output.bag_count) * vector_cost(output.dim);
}

}  // namespace

Wiring::Wiring(std::span<const Table> tables, std::vector<std::string> batch_keys)
    : keys(std::move(batch_keys)) {
  constexpr uint32_t kTwice = UINT32_MAX;
  std::unordered_map<std::string_view, uint32_t> positions;
  for (uint32_t k = 0; k < keys.size(); ++k) {
    if (const auto [at, is_new] = positions.emplace(keys[k], k); !is_new) at->second = kTwice;
  }
  for (uint32_t t = 0; t < tables.size(); ++t) {
    const TableConfig& config = tables[t].config();
    for (const std::string& feature : config.features) {
      const auto at = positions.find(feature);
      if (at == positions.end()) {
        reject("table \"", config.name, "\" reads feature \"", feature,
               "\", which the batch lacks; its keys are ", quote_all(keys));
      }
      if (at->second == kTwice) reject("feature \"", feature, "\" is among the batch's keys more than once");
      wires.push_back({t, at->second});
    }
  }
}

Lookup::Lookup(std::span<const Table> tables, const Wiring& wiring, const Batch& batch, LookupOptions options)
    : shape_(batch, wiring.keys), options_(options), batch_ids_(batch.ids.size()) {
  lay_out(tables, wiring, batch);
  cut_tiles();
  parallel_for(tiles_.size(), work_, [&](size_t t, int) {
    const Tile& tile = tiles_[t];
    for (uint32_t o = tile.first_output; o < tile.end_output; ++o)
      run(tables[outputs_[o].table], batch, outputs_[o], tile);
  });
}

void Lookup::lay_out(std::span<const Table> tables, const Wiring& wiring, const Batch& batch) {
  size_t ids = 0;
  for (const Wiring::Wire& wire : wiring.wires) {
    ids += shape_.key(wire.key).ids;
    width_ += tables[wire.table].dim();
  }
  const bool weighted = options_.pooled && batch.weights;
  rows_ = Scratch<Row>(ids);
  if (options_.for_backward) ids_ = Scratch<Id>(ids);
  if (options_.for_backward && weighted) weights_ = Scratch<float>(ids);

  size_t next_id = 0;
  size_t next_value = 0;
  outputs_.reserve(wiring.wires.size());
  for (const Wiring::Wire& wire : wiring.wires) {
    const Table& table = tables[wire.table];
    const BatchShape::Key& key = shape_.key(wire.key);
    outputs_.push_back({
        .table = wire.table,
        .dim = table.dim(),
        .bag_count = options_.pooled ? samples() : key.ids,
        .id_count = key.ids,
        .bags = options_.pooled ? key.bags : Bags{},
        .mean = table.config().pooling == Pooling::kMean,
        .trains = options_.training && !table.frozen(),
        .offset = next_value,
        .stride = options_.pooled ? width_ : table.dim(),
        .first_id = key.first_id,
        .erasures = table.erasures(),
        .version = table.version(),
        .ids = ids_.data() != nullptr ? &ids_[next_id] : nullptr,
        .rows = &rows_[next_id],
        .weights = weights_.data() != nullptr ? &weights_[next_id] : nullptr,
    });
    next_id += key.ids;
    next_value += options_.pooled ? table.dim() : whole_lines(size_t{key.ids} * table.dim());
    work_ += cost(outputs_.back());
  }
  values_ = Scratch<float>(options_.pooled ? samples() * width_ : next_value);
}

void Lookup::cut_tiles() {
  const size_t target = std::clamp<size_t>(work_ / (4 * static_cast<size_t>(num_threads())), 512, 16384);
  for (uint32_t first = 0, end = 0; first < outputs_.size(); first = end) {
    size_t work = 0;
    size_t width = 0;
    do {
      work += cost(outputs_[end]);
      width += outputs_[end++].dim;
    } while (options_.pooled && end < outputs_.size() && width < kFloatsPerLine);
    const size_t bags = outputs_[first].bag_count;
    const size_t pieces = std::min(bags, (work + target - 1) / target);
    for (size_t p = 0; p < pieces; ++p) {
      tiles_.push_back({first, end, static_cast<uint32_t>(bags * p / pieces),
                        static_cast<uint32_t>(bags * (p + 1) / pieces)});
    }
  }
}

void Lookup::run(const Table& table, const Batch& batch, const Output& output, const Tile& tile) {
  const uint32_t begin = output.bags.begin(tile.first_bag);
  const uint32_t count = output.bags.begin(tile.end_bag) - begin;
  const std::span<const Id> ids = batch.ids.subspan(output.first_id + begin, count);
  Row* rows = output.rows + begin;
  const bool absent = table.find(ids, rows);
  if (output.ids != nullptr && table.config().hash_size) {
    std::transform(rows, rows + count, output.ids + begin, [](Row row) { return Id{row} - 1; });
  } else if (output.ids != nullptr) {
    std::ranges::copy(ids, output.ids + begin);
  }

  BagRange bags = range(table, output, tile);
  bags.ids = batch.ids.data() + output.first_id;
  if (!absent) bags.initial = nullptr;
  if (options_.pooled && batch.weights) {
    bags.weights = batch.weights->data() + output.first_id;
    if (output.weights != nullptr) std::copy_n(bags.weights + begin, count, output.weights + begin);
  }
  kernels().pool(bags, &values_[output.offset], output.stride);
}

BagRange Lookup::range(const Table& table, const Output& output, const Tile& tile) {
  return {.table = table.weights().data(),
          .dim = output.dim,
          .bags = output.bags,
          .first_bag = tile.first_bag,
          .end_bag = tile.end_bag,
          .mean = output.mean,
          .ids = output.ids,
          .rows = output.rows,
          .weights = output.weights,
          .initial = output.trains ? &table.initial() : nullptr};
}

std::vector<Strided> Lookup::split(Strided pooled) const {
  std::vector<Strided> parts;
  parts.reserve(outputs_.size());
  for (const Output& output : outputs_) {
    parts.push_back(
        {samples() > 0 && pooled.data != nullptr ? pooled.data + output.offset : nullptr, pooled.stride});
  }
  return parts;
}

void Lookup::check_gradients(std::span<const Strided> gradients) const {
  if (!options_.for_backward) reject("this lookup was not made for a backward pass");
  if (gradients.size() != outputs_.size()) {
    reject("there are ", gradients.size(), " gradients for ", outputs_.size(), " outputs");
  }
}

void Lookup::weight_gradients(std::span<const Table> tables, std::span<const Strided> gradients,
                              float* out) const {
  check_gradients(gradients);
  for (const Output& output : outputs_) {
    if (tables[output.table].version() != output.version) {
      reject<std::runtime_error>(
          "table \"", tables[output.table].config().name,
          "\" changed between a lookup and its backward pass, which needs the rows for "
          "the gradient of the per-id weights");
    }
  }
  // A feature that reads several tables gets a sum from each. They add in rounds, one table at a time.
  std::unordered_map<size_t, uint32_t> readers;
  std::vector<uint32_t> round_of;
  uint32_t rounds = 0;
  for (const Output& output : outputs_) {
    round_of.push_back(output.id_count > 0 ? readers[output.first_id]++ : 0);
    rounds = std::max(rounds, round_of.back() + 1);
  }
  std::fill_n(out, batch_ids_, 0.0F);
  for (uint32_t round = 0; round < rounds; ++round) {
    parallel_for(tiles_.size(), work_, [&](size_t t, int) {
      const Tile& tile = tiles_[t];
      for (uint32_t o = tile.first_output; o < tile.end_output; ++o) {
        if (round_of[o] != round || gradients[o].data == nullptr) continue;
        kernels().weight_gradients(range(tables[outputs_[o].table], outputs_[o], tile), gradients[o].data,
                                   gradients[o].stride, out + outputs_[o].first_id);
      }
    });
  }
}

}  // namespace hashbag
