// Loads and stores four columns of a row in any number format: in one access where the address allows it.
#pragma once

#include <cmath>

#include "hashbag/cpu/kernels.h"
#include "hashbag/cuda/kernels/threads.h"

namespace hashbag::cuda {

struct Math {
  using Floats = float;
  using Words = uint32_t;

  static HASHBAG_SHARED float to_floats(uint32_t word) { return static_cast<float>(word); }
  static HASHBAG_SHARED float sqrt(float x) { return sqrtf(x); }
};

/// Columns past the end of the row are zeros.
struct Quad {
  float at[kQuad];

  HASHBAG_DEVICE void add(const Quad& other, float weight) {
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kQuad; ++k) at[k] += other.at[k] * weight;
  }
  HASHBAG_DEVICE float dot(const Quad& other) const {
    return (at[0] * other.at[0] + at[1] * other.at[1]) + (at[2] * other.at[2] + at[3] * other.at[3]);
  }
};

HASHBAG_DEVICE std::byte* row_of(const MatrixView& matrix, Row row) {
  return static_cast<std::byte*>(matrix.data) + row * matrix.pitch * value_bytes(matrix.format);
}

/// Up to four adjacent columns of rows of one width.
struct Part {
  uint32_t column;
  uint32_t count;

  HASHBAG_DEVICE Part(uint32_t first, uint32_t dim) : column(first), count(least(dim - first, kQuad)) {}

  HASHBAG_DEVICE Quad load(const float* row) const {
    const float* from = row + column;
    if (is_whole(from)) {
      const float4 whole = *reinterpret_cast<const float4*>(from);
      return {{whole.x, whole.y, whole.z, whole.w}};
    }
    return {{from[0], count > 1 ? from[1] : 0, count > 2 ? from[2] : 0, count > 3 ? from[3] : 0}};
  }

  HASHBAG_DEVICE void store(float* row, const Quad& values) const {
    float* to = row + column;
    if (is_whole(to)) {
      *reinterpret_cast<float4*>(to) = float4{values.at[0], values.at[1], values.at[2], values.at[3]};
      return;
    }
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kQuad; ++k) {
      if (k < count) to[k] = values.at[k];
    }
  }

  /// The stored bits, for `widen`. The two are apart so that several loads can be in flight.
  HASHBAG_DEVICE Quad load_stored(const std::byte* row, Format format) const {
    if (format == Format::kFp32) return load(reinterpret_cast<const float*>(row));
    const uint16_t* from = reinterpret_cast<const uint16_t*>(row) + column;
    uint2 pairs{};
    if (is_whole(from)) {
      pairs = *reinterpret_cast<const uint2*>(from);
    } else {
      pairs.x = from[0] | (count > 1 ? uint32_t{from[1]} << 16 : 0);
      pairs.y = (count > 2 ? from[2] : 0U) | (count > 3 ? uint32_t{from[3]} << 16 : 0);
    }
    return {{formats::from_bits<Math>(pairs.x), formats::from_bits<Math>(pairs.y), 0, 0}};
  }

  static HASHBAG_DEVICE Quad widen(const Quad& stored, Format format) {
    if (format == Format::kFp32) return stored;
    Quad values;
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kQuad; ++k)
      values.at[k] = widen((formats::bits_of<Math>(stored.at[k / 2]) >> (k % 2 * 16)) & 0xFFFF, format);
    return values;
  }

  HASHBAG_DEVICE void store_nearest(std::byte* row, Format format, const Quad& values) const {
    store_rounded(row, format, values, [&](uint32_t k) { return nearest(values.at[k], format); });
  }

  HASHBAG_DEVICE void store_stochastic(std::byte* row, Format format, const Quad& values,
                                       RoundingNoise noise) const {
    store_rounded(row, format, values, [&](uint32_t k) {
      const uint32_t bits = noise.at(column + k);
      return format == Format::kBf16 ? formats::Bf16::stochastic<Math>(values.at[k], bits)
                                     : formats::Fp16::stochastic<Math>(values.at[k], bits);
    });
  }

  /// An id's initial values, as a row of `format` holds them.
  HASHBAG_DEVICE Quad initial(const InitialValues& initial, Id id, Format format) const {
    const uint64_t key = initial.row_key(id);
    Quad values;
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kQuad; ++k) {
      const float value = k < count ? initial.at<Math>(key, column + k) : 0;
      values.at[k] = format == Format::kFp32 ? value : widen(nearest(value, format), format);
    }
    return values;
  }

 private:
  template <typename Value>
  HASHBAG_DEVICE bool is_whole(const Value* at) const {
    return count == kQuad && reinterpret_cast<uintptr_t>(at) % (kQuad * sizeof(Value)) == 0;
  }
  static HASHBAG_DEVICE float widen(uint32_t half, Format format) {
    return format == Format::kBf16 ? formats::Bf16::widen<Math>(half) : formats::Fp16::widen<Math>(half);
  }
  static HASHBAG_DEVICE uint32_t nearest(float value, Format format) {
    return format == Format::kBf16 ? formats::Bf16::nearest<Math>(value)
                                   : formats::Fp16::nearest<Math>(value);
  }

  template <typename Half>
  HASHBAG_DEVICE void store_rounded(std::byte* row, Format format, const Quad& values,
                                    const Half& half) const {
    if (format == Format::kFp32) return store(reinterpret_cast<float*>(row), values);
    const uint32_t halves[kQuad] = {half(0), half(1), half(2), half(3)};
    uint16_t* to = reinterpret_cast<uint16_t*>(row) + column;
    if (is_whole(to)) {
      *reinterpret_cast<uint2*>(to) = uint2{halves[0] | halves[1] << 16, halves[2] | halves[3] << 16};
      return;
    }
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kQuad; ++k) {
      if (k < count) to[k] = static_cast<uint16_t>(halves[k]);
    }
  }
};

}  // namespace hashbag::cuda
