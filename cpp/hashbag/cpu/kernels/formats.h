// Loads and stores one vector of a row in any number format. A `Part` is a Whole or a Tail.
#pragma once

#include <type_traits>

#include "hashbag/core/formats.h"
#include "hashbag/cpu/kernels/shape.h"

namespace hashbag::HASHBAG_VARIANT {

// NOLINTNEXTLINE(modernize-use-using): as in Lanes
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));

template <typename F>
inline constexpr bool kIsFp32 = std::is_same_v<F, formats::Fp32>;

/// Copies the halves that `part` has, in pieces of constant size.
template <typename Part>
HASHBAG_SHARED void copy_halves(Part part, void* to, const void* from) {
  if constexpr (std::is_same_v<Part, Whole>) {
    __builtin_memcpy(to, from, sizeof(Halves));
  } else {
    size_t done = 0;
#pragma GCC unroll 5
    for (uint32_t piece = kLanes; piece > 0; piece /= 2) {
      if ((part.lanes & piece) == 0) continue;
      __builtin_memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done,
                       piece * sizeof(uint16_t));
      done += piece * sizeof(uint16_t);
    }
  }
}

// GCC 12 splits its own conversions between halves and words into several instructions.

template <typename F>
HASHBAG_SHARED Vec widen(Halves halves) {
#if defined(HASHBAG_AVX512)
  const auto bits = __builtin_bit_cast(__m256i, halves);
  if constexpr (std::is_same_v<F, formats::Fp16>) return _mm512_maskz_cvtph_ps(0xFFFF, bits);
  return F::template widen<Math>(__builtin_bit_cast(Words, _mm512_maskz_cvtepu16_epi32(0xFFFF, bits)));
#elif defined(HASHBAG_AVX2)
  const auto bits = __builtin_bit_cast(__m128i, halves);
  if constexpr (std::is_same_v<F, formats::Fp16>) return _mm256_cvtph_ps(bits);
  return F::template widen<Math>(__builtin_bit_cast(Words, _mm256_cvtepu16_epi32(bits)));
#else
  return F::template widen<Math>(__builtin_convertvector(halves, Words));
#endif
}

HASHBAG_SHARED Halves low_halves(Words words) {
#if defined(HASHBAG_AVX512)
  return __builtin_bit_cast(Halves, _mm512_maskz_cvtepi32_epi16(0xFFFF, __builtin_bit_cast(__m512i, words)));
#elif defined(HASHBAG_AVX2)
  const auto bits = __builtin_bit_cast(__m256i, words);
  return __builtin_bit_cast(
      Halves, _mm_packus_epi32(_mm256_castsi256_si128(bits), _mm256_extracti128_si256(bits, 1)));
#else
  return __builtin_convertvector(words, Halves);
#endif
}

template <typename F, typename Part>
HASHBAG_SHARED Vec load_part(Part part, const typename F::Value* row) {
  if constexpr (kIsFp32<F>) {
    return part.load(row);
  } else {
    Halves halves{};
    copy_halves(part, &halves, row + size_t{part.index} * kLanes);
    return widen<F>(halves);
  }
}

template <typename Part>
HASHBAG_SHARED void store_halves(Part part, uint16_t* row, Words words) {
  const Halves halves = low_halves(words);
  copy_halves(part, row + size_t{part.index} * kLanes, &halves);
}

template <typename F, typename Part>
HASHBAG_SHARED void store_nearest(Part part, typename F::Value* row, Vec values) {
  if constexpr (kIsFp32<F>) {
    part.store(row, values);
  } else {
    store_halves(part, row, F::template nearest<Math>(values));
  }
}

/// Stores one row's vectors, in order, with stochastic rounding.
template <typename F>
struct RowWriter {
  typename F::Value* row;
  Words noise{};
  Words stride{};

  HASHBAG_SHARED RowWriter(typename F::Value* to, uint64_t step_key, const Id* id) : row(to) {
    if constexpr (!kIsFp32<F>) {
      const RoundingNoise bits = RoundingNoise::of(step_key, *id);
      noise = bits.at(lane_numbers());
      stride += kLanes * bits.stride;
    }
  }

  template <typename Part>
  HASHBAG_SHARED void store(Part part, Vec values) {
    if constexpr (kIsFp32<F>) {
      part.store(row, values);
    } else {
      store_halves(part, row, F::template stochastic<Math>(values, noise));
      noise += stride;
    }
  }
};

/// What `store_nearest` and then `load_part` would give.
template <typename F>
HASHBAG_SHARED Vec rounded(Vec values) {
  if constexpr (kIsFp32<F>) {
    return values;
  } else {
    return widen<F>(low_halves(F::template nearest<Math>(values)));
  }
}

/// Calls `body(format, shape)`. To keep the build short, 16-bit rows have only the exact shapes as constants.
template <typename Body>
HASHBAG_SHARED void with_rows(Format format, uint32_t dim, const Body& body) {
  formats::visit(format,
                 [&](auto f) { with_shape<kIsFp32<decltype(f)>>(dim, [&](auto shape) { body(f, shape); }); });
}

}  // namespace hashbag::HASHBAG_VARIANT
