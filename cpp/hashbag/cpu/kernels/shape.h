// A row as a run of vectors. Common widths are compile-time constants, so that a row's sum stays in
// registers; any other width runs the same code on the stack.
#pragma once

#include "hashbag/cpu/kernels/vector.h"

namespace hashbag::HASHBAG_VARIANT {

/// A whole vector of a row.
struct Whole {
  uint32_t index;

  HASHBAG_SHARED Vec load(const float* row) const {
    return HASHBAG_VARIANT::load(row + size_t{index} * kLanes);
  }
  HASHBAG_SHARED void store(float* row, Vec v) const {
    HASHBAG_VARIANT::store(row + size_t{index} * kLanes, v);
  }
  HASHBAG_SHARED Vec trim(Vec v) const { return v; }
};

/// The last vector of a row, which may be short. Its other lanes read as zeros.
struct Tail {
  uint32_t index;
  uint32_t lanes;

  HASHBAG_SHARED Vec load(const float* row) const { return load_first(row + size_t{index} * kLanes, lanes); }
  HASHBAG_SHARED void store(float* row, Vec v) const { store_first(row + size_t{index} * kLanes, v, lanes); }
  HASHBAG_SHARED Vec trim(Vec v) const {
    return __builtin_bit_cast(Vec, __builtin_bit_cast(Ints, v) & first_lanes(lanes));
  }
};

/// Rows of `kVectors` vectors (0: known only at run time), the last of them whole if `kExact`.
template <uint32_t kVectors, bool kExact>
struct Shape {
  /// Room for one row.
  using Values = Vec[kVectors > 0 ? kVectors : kMaxDim / kLanes];

  uint32_t given_dim;

  HASHBAG_SHARED size_t dim() const { return kExact ? kVectors * kLanes : given_dim; }

  /// Calls `body` with a Whole or a Tail for each vector.
  template <typename Body>
  HASHBAG_SHARED void each(const Body& body) const {
    if constexpr (kVectors > 0) {
      constexpr uint32_t kWhole = kExact ? kVectors : kVectors - 1;
#pragma GCC unroll 16
      for (uint32_t v = 0; v != kWhole; ++v) body(Whole{v});
      if constexpr (!kExact) body(Tail{kWhole, given_dim - kWhole * kLanes});
    } else {
      const uint32_t whole = given_dim / kLanes;
      for (uint32_t v = 0; v < whole; ++v) body(Whole{v});
      if (given_dim % kLanes != 0) body(Tail{whole, given_dim % kLanes});
    }
  }

  /// Starts loading a row of `count` values. Past the first lines of a long row the hardware follows.
  template <typename Value>
  static HASHBAG_SHARED void prefetch(const Value* row, size_t count) {
    constexpr size_t kPerLine = kFloatsPerLine * sizeof(float) / sizeof(Value);
    const size_t wanted = least(count, 16 * kPerLine);
#pragma GCC unroll 16
    for (size_t at = 0; at < wanted; at += kPerLine) __builtin_prefetch(row + at);
    // Such rows do not start at a line's start, so they may reach into one more.
    if (count % kPerLine != 0 && kPerLine % count != 0) __builtin_prefetch(row + wanted - 1);
  }

  /// How many rows to prefetch ahead. Prefetches go one row at a time: a CPU drops most of a burst.
  HASHBAG_SHARED uint32_t lookahead() const { return dim() <= 16 ? 32 : dim() <= 128 ? 16 : 4; }
};

/// Calls `body` with the shape of rows of `dim` values. Without `kShort`, the short rows that end in part of
/// a vector get no shapes of their own.
template <bool kShort = true, typename Body>
HASHBAG_SHARED auto with_shape(uint32_t dim, const Body& body) {
  switch (dim) {
    case kLanes:
      return body(Shape<1, true>{dim});
    case 2 * kLanes:
      return body(Shape<2, true>{dim});
    case 4 * kLanes:
      return body(Shape<4, true>{dim});
    case 8 * kLanes:
      return body(Shape<8, true>{dim});
    case 16 * kLanes:
      return body(Shape<16, true>{dim});
    default:
      break;
  }
  if constexpr (kShort) {
    if (dim < kLanes) return body(Shape<1, false>{dim});
    if (dim < 2 * kLanes) return body(Shape<2, false>{dim});
    if (dim <= 3 * kLanes) return body(Shape<3, false>{dim});
  }
  return body(Shape<0, false>{dim});
}

}  // namespace hashbag::HASHBAG_VARIANT
