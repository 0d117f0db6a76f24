// The number formats of a table's rows, and their conversions, each written once for scalars and vectors.
//
// `Math` is as in initial.h. A 16-bit value lies in the low half of a word. `stochastic` rounds away from
// zero with the probability that makes the result right on average, and reads the top bits of `noise`.
#pragma once

#include "hashbag/core/hash.h"
#include "hashbag/core/types.h"

namespace hashbag {

enum class Format : uint8_t { kFp32, kBf16, kFp16 };

HASHBAG_SHARED size_t value_bytes(Format format) { return format == Format::kFp32 ? 4 : 2; }

/// The random bits that round one row in one step. Each column's are uniform, and any two are independent.
struct RoundingNoise {
  uint32_t first;
  uint32_t stride;

  static HASHBAG_SHARED uint64_t step_key(uint64_t table_key, int64_t step) {
    return mix64(table_key + kGolden * static_cast<uint64_t>(step));
  }
  static HASHBAG_SHARED RoundingNoise of(uint64_t step_key, Id id) {
    const uint64_t bits = mix64(static_cast<uint64_t>(id) ^ step_key);
    return {static_cast<uint32_t>(bits), static_cast<uint32_t>(bits >> 32)};
  }
  template <typename Words>
  HASHBAG_SHARED Words at(Words columns) const {
    return columns * stride + first;
  }
};

namespace formats {

template <typename Math>
HASHBAG_SHARED typename Math::Words bits_of(typename Math::Floats values) {
  return __builtin_bit_cast(typename Math::Words, values);
}
template <typename Math>
HASHBAG_SHARED typename Math::Floats from_bits(typename Math::Words bits) {
  return __builtin_bit_cast(typename Math::Floats, bits);
}

struct Fp32 {
  using Value = float;
};

struct Bf16 {
  using Value = uint16_t;

  template <typename Math>
  static HASHBAG_SHARED auto widen(typename Math::Words halves) {
    return from_bits<Math>(halves << 16);
  }
  template <typename Math>
  static HASHBAG_SHARED auto nearest(typename Math::Floats values) {
    const typename Math::Words bits = bits_of<Math>(values);
    // NOLINTNEXTLINE(misc-redundant-expression): a NaN must stay one
    return (values == values ? bits + ((bits >> 16) & 1) + 0x7FFF : bits | 0x400000) >> 16;
  }
  /// For results of arithmetic, whose NaNs are quiet.
  template <typename Math>
  static HASHBAG_SHARED auto stochastic(typename Math::Floats values, typename Math::Words noise) {
    // NOLINTNEXTLINE(misc-redundant-expression): a NaN must not carry into the sign
    return (bits_of<Math>(values) + (values == values ? noise >> 16 : typename Math::Words{})) >> 16;
  }
};

struct Fp16 {
  using Value = uint16_t;

  template <typename Math>
  static HASHBAG_SHARED auto widen(typename Math::Words halves) {
    const typename Math::Words shifted = (halves & 0x7FFF) << 13;
    const auto tiny = bits_of<Math>(from_bits<Math>(shifted + kLeastNormal) - 0x1p-14F);
    const auto normal = shifted >= (31U << 23) ? shifted | kInfinity : shifted + kRebias;
    return from_bits<Math>((shifted < (1U << 23) ? tiny : normal) | (halves & 0x8000) << 16);
  }
  template <typename Math>
  static HASHBAG_SHARED auto nearest(typename Math::Floats values) {
    const typename Math::Words size = bits_of<Math>(values) & 0x7FFFFFFF;
    // Floats from 0.5 up are as far apart as the subnormal halves, so this sum does the rounding.
    const auto tiny = bits_of<Math>(from_bits<Math>(size) + 0.5F) - 0x3F000000;
    const auto normal = (size - kRebias + 0xFFF + ((size >> 13) & 1)) >> 13;
    return finished<Math>(values, size < kLeastNormal ? tiny : normal);
  }
  template <typename Math>
  static HASHBAG_SHARED auto stochastic(typename Math::Floats values, typename Math::Words noise) {
    const typename Math::Words size = bits_of<Math>(values) & 0x7FFFFFFF;
    // The least normal halves are as far apart as the subnormal ones.
    const auto tiny = bits_of<Math>(from_bits<Math>(size) + 0x1p-14F) - kLeastNormal;
    return finished<Math>(values, ((size < kLeastNormal ? tiny : size - kRebias) + (noise >> 19)) >> 13);
  }

 private:
  // As the bits of floats.
  static constexpr uint32_t kRebias = 112U << 23, kLeastNormal = 113U << 23, kInfinity = 255U << 23;

  template <typename Math>
  static HASHBAG_SHARED typename Math::Words finished(typename Math::Floats values,
                                                      typename Math::Words size) {
    const auto infinite = typename Math::Words{} + 0x7C00;
    // NOLINTNEXTLINE(misc-redundant-expression): false for a NaN
    const auto bounded = values == values ? (size < infinite ? size : infinite) : infinite + 0x200;
    return bounded | ((bits_of<Math>(values) >> 16) & 0x8000);
  }
};

/// Calls `body` with the conversions of `format`. For host code.
template <typename Body>
inline __attribute__((always_inline)) auto visit(Format format, const Body& body) {
  switch (format) {
    case Format::kBf16:
      return body(Bf16{});
    case Format::kFp16:
      return body(Fp16{});
    default:
      return body(Fp32{});
  }
}

}  // namespace formats
}  // namespace hashbag
