// The buffers that every source of samples fills, and the rule that holds some samples out.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include "hashbag/core/hash.h"

namespace hashbag::features {

/// The caller's memory for `labels.size()` samples. A sample's dense values, and its ids, are adjacent.
struct SampleBuffers {
  std::span<float> labels;
  std::span<float> dense;
  std::span<int64_t> ids;

  bool has_shape(size_t dense_features, size_t sparse_features) const {
    return dense.size() == labels.size() * dense_features && ids.size() == labels.size() * sparse_features;
  }
};

/// Maps a hash to [0, 1).
constexpr double unit_interval(uint64_t hash) { return static_cast<double>(hash >> 11) * 0x1p-53; }

/// Whether the sample with this number is kept for evaluation. No seed enters, so that runs with different
/// seeds are scored on the same samples.
constexpr bool is_held_out(uint64_t sample, double fraction) {
  return unit_interval(mix64((sample + 1) * kGolden)) < fraction;
}

}  // namespace hashbag::features
