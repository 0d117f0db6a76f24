// Puts the host's descriptions of work into the form that the kernels take, in device memory.
#pragma once

#include <algorithm>

#include "hashbag/cuda/gpu.h"
#include "hashbag/cuda/kernels.h"

namespace hashbag::cuda {

/// Arrays that are on the device for as long as this lives.
class Uploads {
 public:
  explicit Uploads(const Call& call) : call_(call) {}

  /// `count` values from the `first` on; null for null.
  template <typename T>
  const T* add(const T* values, size_t first, size_t count) {
    return values == nullptr ? nullptr : keep(call_.upload(values + first, count));
  }
  template <typename T>
  T* add(const std::vector<T>& values) {
    return keep(call_.upload(values));
  }
  template <typename T>
  const T* add_one(const T& value) {
    return add(&value, 0, 1);
  }

  template <typename T>
  T* add_unset(size_t count) {
    return keep(call_.allocate<T>(count));
  }

  /// Hands the arrays over, to outlive this.
  Pinned release() { return std::move(held_); }

  /// The range's bags and positions are counted from its first.
  PoolTasks add(const BagRange& range, float* out, size_t stride) {
    const uint32_t bags = range.end_bag - range.first_bag, first = range.bags.begin(range.first_bag);
    const uint32_t ids = range.bags.begin(range.end_bag) - first;
    const auto add_bags = [&](Bags given) {
      return Bags{given.offsets ? add_offsets(given.offsets + range.first_bag, bags) : nullptr, given.length};
    };
    PoolTask task{.table = {const_cast<void*>(range.table), range.dim, range.format, range.pitch},
                  .bags = add_bags(range.bags),
                  .end_bag = bags,
                  .mean = range.mean_over != nullptr,
                  .reads_initial = range.initial != nullptr,
                  .rows = add(range.rows, first, ids),
                  .weights = add(range.weights, first, ids),
                  .out = out,
                  .stride = stride};
    if (task.mean) task.mean_over = add_bags(*range.mean_over);
    if (task.reads_initial) {
      task.initial = *range.initial;
      task.ids = add(range.ids, first, ids);
    }
    return {add_one(task), 1, bags, range.dim};
  }

  Sums add(const RowRange& range, const Target& target) {
    std::vector<Entry> entries(range.count);
    const bool rounds = target.table.format != Format::kFp32;
    for (uint32_t r = 0; r < range.count; ++r) entries[r] = {rounds ? range.ids[r] : 0, range.rows[r], 0, 0};
    std::vector<Share> shares(range.starts[range.count] - range.starts[0]);
    std::transform(range.terms + range.starts[0], range.terms + range.starts[range.count], shares.begin(),
                   [](const Term& term) { return Share{term.gradient, term.weight}; });
    Sums sums{.count = add_one(range.count),
              .entries = add(entries),
              .starts = add_offsets(range.starts, range.count),
              .shares = add(shares),
              .targets = add_one(target),
              .most_entries = range.count,
              .most_shares = static_cast<uint32_t>(shares.size()),
              .widest = range.dim};
    sums.partials = add_unset<float>(partial_floats(sums));
    return sums;
  }

 private:
  template <typename T>
  T* keep(const Buffer<T>& buffer) {
    held_.push_back(buffer);
    return buffer.get();
  }
  const uint32_t* add_offsets(const uint32_t* offsets, uint32_t count) {
    std::vector<uint32_t> from_zero(offsets, offsets + count + 1);
    for (uint32_t& offset : from_zero) offset -= offsets[0];
    return add(from_zero);
  }

  const Call& call_;
  Pinned held_;
};

}  // namespace hashbag::cuda
