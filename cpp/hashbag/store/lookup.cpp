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
  parallel_for(tiles_.size(), work_,
               [&](size_t t, int) { run(tables[outputs_[tiles_[t].output].table], batch, tiles_[t]); });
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

  constexpr size_t kLine = 16;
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
    next_value += options_.pooled ? table.dim() : (size_t{key.ids} * table.dim() + kLine - 1) / kLine * kLine;
    work_ += cost(outputs_.back());
  }
  values_ = Scratch<float>(options_.pooled ? samples() * width_ : next_value);
}

void Lookup::cut_tiles() {
  const size_t target = std::clamp<size_t>(work_ / (8 * static_cast<size_t>(num_threads())), 512, 16384);
  tiles_.reserve(outputs_.size() + work_ / target);
  for (uint32_t o = 0; o < outputs_.size(); ++o) {
    const size_t bags = outputs_[o].bag_count;
    const size_t pieces = std::min(bags, (cost(outputs_[o]) + target - 1) / target);
    for (size_t p = 0; p < pieces; ++p) {
      tiles_.push_back(
          {o, static_cast<uint32_t>(bags * p / pieces), static_cast<uint32_t>(bags * (p + 1) / pieces)});
    }
  }
}

void Lookup::run(const Table& table, const Batch& batch, Tile& tile) {
  const Output& output = outputs_[tile.output];
  const uint32_t begin = output.bags.begin(tile.first_bag);
  const uint32_t end = output.bags.begin(tile.end_bag);
  const Id* ids = batch.ids.data() + output.first_id;
  const float* weights = options_.pooled && batch.weights ? batch.weights->data() + output.first_id : nullptr;

  tile.has_absent = table.find({ids + begin, ids + end}, output.rows + begin);
  if (output.ids != nullptr && table.config().hash_size) {
    std::transform(output.rows + begin, output.rows + end, output.ids + begin,
                   [](Row row) { return Id{row} - 1; });
  } else if (output.ids != nullptr) {
    std::copy(ids + begin, ids + end, output.ids + begin);
  }
  if (weights != nullptr && output.weights != nullptr)
    std::copy(weights + begin, weights + end, output.weights + begin);

  BagRange bags = range(table, tile);
  bags.ids = ids;
  bags.weights = weights;
  kernels().pool(bags, &values_[output.offset], output.stride);
}

BagRange Lookup::range(const Table& table, const Tile& tile) const {
  const Output& output = outputs_[tile.output];
  return {.table = table.weights().data(),
          .dim = output.dim,
          .bags = output.bags,
          .first_bag = tile.first_bag,
          .end_bag = tile.end_bag,
          .mean = output.mean,
          .ids = output.ids,
          .rows = output.rows,
          .weights = output.weights,
          .initial = tile.has_absent && output.trains ? &table.initial() : nullptr};
}

std::vector<Strided> Lookup::split(Strided pooled) const {
  std::vector<Strided> parts;
  parts.reserve(outputs_.size());
  for (const Output& output : outputs_) {
    parts.push_back({samples() > 0 ? pooled.data + output.offset : nullptr, pooled.stride});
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
      const uint32_t o = tiles_[t].output;
      if (round_of[o] != round || gradients[o].data == nullptr) return;
      kernels().weight_gradients(range(tables[outputs_[o].table], tiles_[t]), gradients[o].data,
                                 gradients[o].stride, out + outputs_[o].first_id);
    });
  }
}

}  // namespace hashbag
