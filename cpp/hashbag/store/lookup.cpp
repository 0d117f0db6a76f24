#include "hashbag/store/lookup.h"

#include <algorithm>

#include "hashbag/core/errors.h"
#include "hashbag/store/reach.h"

namespace hashbag {

Lookup::Lookup(std::span<const Table> tables, const Wiring& wiring, const Batch& batch, LookupOptions options)
    : Layout(tables, wiring, batch, options.pooled), for_backward_(options.for_backward) {
  place_rows();
  if (!for_backward_) return;
  kept_ids_ = Scratch<Id>(ids());
  if (options.pooled && batch.weights) kept_weights_ = Scratch<float>(ids());
  copies_.reserve(outputs_.size());
  for (Output& output : outputs_) {
    const auto to = static_cast<size_t>(output.rows - rows_.data());
    copies_.push_back({output.ids, output.weights, to});
    output.ids = kept_ids_.data() + to;
    if (output.weights != nullptr) output.weights = kept_weights_.data() + to;
  }
}

Lookup::Lookup(std::vector<Output> outputs, std::shared_ptr<const void> owner)
    : Layout(std::move(outputs)), owner_(std::move(owner)) {
  place_rows();
}

void Lookup::place_rows() {
  found_early_.resize(outputs_.size());
  rows_ = Scratch<Row>(ids());
  Row* next = rows_.data();
  for (Output& output : outputs_) output.rows = std::exchange(next, next + output.id_count);
}

void Lookup::prepare(const Table& table, uint32_t o) {
  Output& output = outputs_[o];
  if (output.found && !copies_.empty()) copies_[o].ids = nullptr;  // the batch may be gone
  found_early_[o] = static_cast<char>(output.found && output.erasures == table.erasures());
  output.found = true;
  output.erasures = table.erasures();
}

void Lookup::find(const Table& table, uint32_t o) {
  prepare(table, o);
  find_range(table, o, 0, outputs_[o].bag_count);
}

void Lookup::run(std::span<const Table> tables, bool training, float* out) {
  if (out == nullptr) {
    out = values_.fit(std::max<size_t>(floats(), 1));
  } else if (!outputs_.empty()) {
    device_ = tables[outputs_.front().table].device();
    if (std::ranges::any_of(outputs_,
                            [&](const Output& output) { return tables[output.table].device() != device_; }))
      reject("the tables of a lookup into the caller's memory must be on one device");
  }
  for (uint32_t o = 0; o < outputs_.size(); ++o) {
    const Table& table = tables[outputs_[o].table];
    set_trains(o, training && !table.frozen());
    prepare(table, o);
    outputs_[o].version = table.version();
  }
  for_each_tile(work(), [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    const Output& output = outputs_[o];
    if (!tables[output.table].values().direct()) return;
    kernels().pool(find_range(tables[output.table], o, first_bag, end_bag), out + output.offset,
                   output.stride);
  });
  pool_indirect(tables, out);
}

void Lookup::pool_indirect(std::span<const Table> tables, float* out) const {
  const auto is_direct = [&](const Output& output) { return tables[output.table].values().direct(); };
  if (std::ranges::all_of(outputs_, is_direct)) return;
  std::vector<char> needs_initial(outputs_.size());
  for_each_tile(ids(), [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    if (!is_direct(outputs_[o]) &&
        find_range(tables[outputs_[o].table], o, first_bag, end_bag).initial != nullptr)
      __atomic_store_n(&needs_initial[o], 1, __ATOMIC_RELAXED);
  });
  const Reach reach(tables, outputs_, Cache::Purpose::kLookup);
  const auto reached = [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    BagRange bags = reach.redirect(o, range(tables[outputs_[o].table], outputs_[o], first_bag, end_bag));
    if (needs_initial[o] == 0) bags.initial = nullptr;
    return bags;
  };
  for_each_tile(device_ != nullptr ? 0 : work(), [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    const Output& output = outputs_[o];
    if (!is_direct(output) && tables[output.table].device() == nullptr)
      kernels().pool(reached(o, first_bag, end_bag), out + output.offset, output.stride);
  });
  for (uint32_t o = 0; o < outputs_.size(); ++o) {
    const Output& output = outputs_[o];
    Device* const device = tables[output.table].device();
    if (device == nullptr || output.bag_count == 0) continue;
    if (device_ != nullptr) {
      device->pool(reached(o, 0, output.bag_count), out + output.offset, output.stride);
      continue;
    }
    const size_t floats = size_t{output.bag_count} * output.dim;
    const auto pooled = device->allocate(floats * sizeof(float), false);
    device->pool(reached(o, 0, output.bag_count), reinterpret_cast<float*>(pooled.get()), output.dim);
    Scratch<float> staged;
    const bool packed = output.stride == output.dim;
    device->copy(packed ? out + output.offset : staged.fit(floats), pooled.get(), floats * sizeof(float));
    if (!packed) {
      for (size_t bag = 0; bag < output.bag_count; ++bag)
        std::copy_n(&staged[bag * output.dim], output.dim, out + output.offset + bag * output.stride);
    }
  }
}

BagRange Lookup::find_range(const Table& table, uint32_t o, uint32_t first_bag, uint32_t end_bag) const {
  const Output& output = outputs_[o];
  const uint32_t begin = output.bags.begin(first_bag);
  const uint32_t count = output.bags.begin(end_bag) - begin;
  const Copy* copy = copies_.empty() || copies_[o].ids == nullptr ? nullptr : &copies_[o];
  const std::span<const Id> ids((copy != nullptr ? copy->ids : output.ids) + begin, count);
  Row* rows = output.rows + begin;
  const bool absent = found_early_[o] ? table.find_absent(ids, rows) : table.find(ids, rows);
  if (copy != nullptr) {
    Id* kept = kept_ids_.data() + copy->to + begin;
    if (table.config().hash_size) {
      std::transform(rows, rows + count, kept, [](Row row) { return Id{row} - 1; });
    } else {
      std::ranges::copy(ids, kept);
    }
    if (copy->weights != nullptr)
      std::copy_n(copy->weights + begin, count, kept_weights_.data() + copy->to + begin);
  }
  BagRange bags = range(table, output, first_bag, end_bag);
  if (!absent) bags.initial = nullptr;
  return bags;
}

BagRange Lookup::range(const Table& table, const Output& output, uint32_t first_bag, uint32_t end_bag) {
  return {.table = table.weights().view().data,
          .format = table.weights().format(),
          .pitch = output.dim,
          .dim = output.dim,
          .bags = output.bags,
          .first_bag = first_bag,
          .end_bag = end_bag,
          .mean_over = output.mean ? &output.bags : nullptr,
          .ids = output.ids,
          .rows = output.rows,
          .weights = output.weights,
          .initial = output.trains && table.config().admit_after == 0 ? &table.initial() : nullptr};
}

void Lookup::check_gradients(std::span<const Strided> gradients) const {
  if (!for_backward_) reject("this lookup was not made for a backward pass");
  if (gradients.size() != outputs_.size()) {
    reject("there are ", gradients.size(), " gradients for ", outputs_.size(), " outputs");
  }
}

void require_unchanged(const Table& table, std::optional<uint64_t> version) {
  if (table.version() == version) return;
  reject<std::runtime_error>("table \"", table.config().name,
                             "\" changed between a lookup and its backward pass, which needs the rows for "
                             "the gradient of the per-id weights");
}

void Lookup::weight_gradients(std::span<const Table> tables, std::span<const Strided> gradients,
                              float* out) const {
  check_gradients(gradients);
  for (const Output& output : outputs_) require_unchanged(tables[output.table], output.version);
  const Reach reach(tables, outputs_, Cache::Purpose::kGradient);
  const auto reached = [&](uint32_t o) {
    return reach.redirect(o, range(tables[outputs_[o].table], outputs_[o], 0, outputs_[o].bag_count));
  };
  std::vector<Strided> on_host(gradients.begin(), gradients.end());
  for (size_t o = 0; o < outputs_.size(); ++o) {
    if (tables[outputs_[o].table].device() != nullptr) on_host[o] = {};
  }
  Layout::weight_gradients(on_host, reached, out);
  for (uint32_t o = 0; o < outputs_.size(); ++o) {
    const Output& output = outputs_[o];
    Device* const device = tables[output.table].device();
    auto [gradient, stride] = gradients[o];
    if (device == nullptr || gradient == nullptr || output.id_count == 0) continue;
    std::shared_ptr<const float> uploaded;
    if (device_ == nullptr) {
      uploaded = upload(*device, gradient, (output.bag_count - 1) * stride + output.dim);
      gradient = uploaded.get();
    }
    device->weight_gradients(reached(o), gradient, stride, out + output.first_id);
  }
}

}  // namespace hashbag
