// The engine's basic types and its limits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hashbag/core/portable.h"

namespace hashbag {

/// A raw id. Every value is legal.
using Id = int64_t;

/// A row's place in its table. Place 0 always holds zeros and stands for an absent id, so that a lookup in
/// eval mode needs no branch.
using Row = uint32_t;
inline constexpr Row kNoRow = 0;

inline constexpr uint32_t kMaxDim = 8192;
inline constexpr uint64_t kMaxRows = 0xFFFFFFFE;
/// The most ids, and the most bags, in a batch; also the most ids that one table trains on in a step.
inline constexpr uint64_t kMaxBatch = 0x7FFFFFFF;
inline constexpr uint64_t kMaxAdmitAfter = 1'000'000'000;

inline constexpr size_t kFloatsPerLine = 16;

/// Rounds a count of floats up to whole cache lines.
HASHBAG_SHARED size_t whole_lines(size_t floats) {
  return (floats + kFloatsPerLine - 1) / kFloatsPerLine * kFloatsPerLine;
}

/// Where the bags of one feature begin among its ids.
struct Bags {
  const uint32_t* offsets = nullptr;  ///< One more than there are bags; null if all have the same length.
  uint32_t length = 1;                ///< That length.

  HASHBAG_SHARED uint32_t begin(uint32_t bag) const { return offsets ? offsets[bag] : bag * length; }
  HASHBAG_SHARED uint32_t length_of(uint32_t bag) const { return begin(bag + 1) - begin(bag); }
};

/// One occurrence's share of a row's gradient: `weight` times the gradient of its bag.
struct __attribute__((packed, aligned(4))) Term {
  const float* gradient;
  float weight;
};

/// The key of an id in a `hash_size` table: its remainder, never negative, as in Python.
HASHBAG_SHARED Id fold(Id id, int64_t hash_size) {
  const Id remainder = id % hash_size;
  return remainder + (remainder < 0 ? hash_size : 0);
}

}  // namespace hashbag
