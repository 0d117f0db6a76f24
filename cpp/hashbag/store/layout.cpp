#include "hashbag/store/layout.h"

#include <algorithm>
#include <string_view>
#include <unordered_map>

#include "hashbag/core/errors.h"

namespace hashbag {
namespace {

size_t cost(const Output& output) {
  return (size_t{output.id_count} + output.bag_count) * vector_cost(output.dim);
}

constexpr uint32_t kTwice = UINT32_MAX;

std::unordered_map<std::string_view, uint32_t> positions_of(std::span<const std::string> keys) {
  std::unordered_map<std::string_view, uint32_t> positions;
  for (uint32_t k = 0; k < keys.size(); ++k) {
    if (const auto [at, is_new] = positions.emplace(keys[k], k); !is_new) at->second = kTwice;
  }
  return positions;
}

}  // namespace

Wiring::Wiring(Configs tables, std::vector<std::string> batch_keys, uint32_t first_table)
    : keys(std::move(batch_keys)) {
  const auto positions = positions_of(keys);
  for (uint32_t t = 0; t < tables.size(); ++t) add(tables[t], first_table + t, positions);
}

Wiring::Wiring(Configs tables, std::vector<std::string> batch_keys, std::span<const uint32_t> chosen)
    : keys(std::move(batch_keys)) {
  const auto positions = positions_of(keys);
  for (const uint32_t t : chosen) {
    if (t >= tables.size()) reject("there is no table number ", t);
    add(tables[t], t, positions);
  }
}

void Wiring::add(const TableConfig& config, uint32_t table,
                 const std::unordered_map<std::string_view, uint32_t>& positions) {
  for (const std::string& feature : config.features) {
    const auto at = positions.find(feature);
    if (at == positions.end()) {
      reject("table \"", config.name, "\" reads feature \"", feature,
             "\", which the batch lacks; its keys are ", quote_all(keys));
    }
    if (at->second == kTwice) reject("feature \"", feature, "\" is among the batch's keys more than once");
    wires.push_back({table, at->second});
  }
}

Layout::Layout(Configs tables, const Wiring& wiring, const Batch& batch, bool pooled)
    : shape_(std::in_place, batch, wiring.keys), pooled_(pooled), batch_ids_(batch.ids.size()) {
  outputs_.reserve(wiring.wires.size());
  for (const Wiring::Wire& wire : wiring.wires) {
    const TableConfig& table = tables[wire.table];
    const BatchShape::Key& key = shape_->key(wire.key);
    outputs_.push_back({
        .table = wire.table,
        .dim = static_cast<uint32_t>(table.dim),
        .bag_count = pooled ? samples() : key.ids,
        .id_count = key.ids,
        .bags = pooled ? key.bags : Bags{},
        .mean = table.pooling == Pooling::kMean,
        .format = table.format,
        .first_id = key.first_id,
        .ids = batch.ids.data() + key.first_id,
        .weights = pooled && batch.weights ? batch.weights->data() + key.first_id : nullptr,
    });
  }
  place_vectors();
  cut_tiles();
}

Layout::Layout(std::vector<Output> outputs) : outputs_(std::move(outputs)) {
  place_vectors();
  cut_tiles();
}

void Layout::place_vectors() {
  for (const Output& output : outputs_) width_ += output.dim;
  size_t next = 0;
  for (Output& output : outputs_) {
    output.offset = next;
    output.stride = pooled_ ? width_ : output.dim;
    next += pooled_ ? output.dim : whole_lines(size_t{output.bag_count} * output.dim);
    ids_ += output.id_count;
    work_ += cost(output);
  }
  floats_ = pooled_ ? samples() * width_ : next;
}

void Layout::cut_tiles() {
  const size_t target = std::clamp<size_t>(work_ / (4 * static_cast<size_t>(num_threads())), 512, 16384);
  for (uint32_t first = 0, end = 0; first < outputs_.size(); first = end) {
    size_t work = 0;
    size_t width = 0;
    do {
      work += cost(outputs_[end]);
      width += outputs_[end++].dim;
    } while (pooled_ && end < outputs_.size() && width < kFloatsPerLine);
    const size_t bags = outputs_[first].bag_count;
    const size_t pieces = std::min(bags, (work + target - 1) / target);
    for (size_t p = 0; p < pieces; ++p) {
      tiles_.push_back({first, end, static_cast<uint32_t>(bags * p / pieces),
                        static_cast<uint32_t>(bags * (p + 1) / pieces)});
    }
  }
}

std::vector<Strided> Layout::split(Strided pooled) const {
  std::vector<Strided> parts;
  parts.reserve(outputs_.size());
  for (const Output& output : outputs_) {
    parts.push_back(
        {samples() > 0 && pooled.data != nullptr ? pooled.data + output.offset : nullptr, pooled.stride});
  }
  return parts;
}

void Layout::weight_gradients(std::span<const Strided> gradients,
                              const std::function<BagRange(uint32_t)>& rows_of, float* out) const {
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
    for_each_tile(work_, [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
      if (round_of[o] != round || gradients[o].data == nullptr) return;
      BagRange range = rows_of(o);
      range.first_bag = first_bag;
      range.end_bag = end_bag;
      kernels().weight_gradients(range, gradients[o].data, gradients[o].stride, out + outputs_[o].first_id);
    });
  }
}

}  // namespace hashbag
