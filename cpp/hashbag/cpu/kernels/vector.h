// The vector type of one kernel variant, and the few operations that the compilers' vector extensions lack.
//
// The build defines HASHBAG_VARIANT, the variant's namespace, and HASHBAG_LANES. Code in this folder calls
// nothing outside that namespace unless it is always inlined; see core/portable.h.
#pragma once

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "hashbag/core/types.h"

#if HASHBAG_LANES == 16 && defined(__AVX512F__)
#define HASHBAG_AVX512
#elif HASHBAG_LANES == 8 && defined(__AVX2__)
#define HASHBAG_AVX2
#endif

#define HASHBAG_INLINE_LAMBDA __attribute__((always_inline))

namespace hashbag::HASHBAG_VARIANT {

inline constexpr uint32_t kLanes = HASHBAG_LANES;

template <uint32_t kCount>
struct Lanes {
  // NOLINTBEGIN(modernize-use-using): GCC drops a dependent vector_size from an alias declaration
  typedef float Floats __attribute__((vector_size(4 * kCount)));
  typedef uint32_t Words __attribute__((vector_size(4 * kCount)));
  typedef int32_t Ints __attribute__((vector_size(4 * kCount)));
  // NOLINTEND(modernize-use-using)
};
using Vec = Lanes<kLanes>::Floats;
using Words = Lanes<kLanes>::Words;
using Ints = Lanes<kLanes>::Ints;

template <typename T>
HASHBAG_SHARED T least(T a, T b) {
  return b < a ? b : a;
}

/// 0, 1, 2, ...
HASHBAG_SHARED Words lane_numbers() {
  Words numbers{};
  for (uint32_t lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

/// All bits set in the first `count` lanes.
HASHBAG_SHARED Ints first_lanes(uint32_t count) {
  return __builtin_bit_cast(Ints, lane_numbers()) < static_cast<int32_t>(count);
}

/// The lower or upper half of a vector of `kCount` lanes.
template <uint32_t kCount, bool kUpper>
HASHBAG_SHARED auto half(typename Lanes<kCount>::Floats v) {
  constexpr int k = kUpper ? kCount / 2 : 0;
  if constexpr (kCount == 16) {
    return __builtin_shufflevector(v, v, k, k + 1, k + 2, k + 3, k + 4, k + 5, k + 6, k + 7);
  } else {
    static_assert(kCount == 8);
    return __builtin_shufflevector(v, v, k, k + 1, k + 2, k + 3);
  }
}

template <uint32_t kCount = kLanes>
HASHBAG_SHARED float sum_lanes(typename Lanes<kCount>::Floats v) {
  if constexpr (kCount == 4) {
    v += __builtin_shufflevector(v, v, 2, 3, 0, 1);
    return v[0] + v[1];
  } else {
    return sum_lanes<kCount / 2>(half<kCount, false>(v) + half<kCount, true>(v));
  }
}

HASHBAG_SHARED Vec load(const float* from) {
  Vec v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

HASHBAG_SHARED void store(float* to, Vec v) { __builtin_memcpy(to, &v, sizeof v); }

/// Reads `count` floats, from 1 to kLanes, and zeroes the other lanes.
HASHBAG_SHARED Vec load_first(const float* from, uint32_t count) {
#if defined(HASHBAG_AVX512)
  return _mm512_maskz_loadu_ps(static_cast<__mmask16>((1U << count) - 1), from);
#elif defined(HASHBAG_AVX2)
  return _mm256_maskload_ps(from, __builtin_bit_cast(__m256i, first_lanes(count)));
#else
  Vec v{};
#pragma GCC unroll 16
  for (uint32_t lane = 0; lane < kLanes; ++lane) v[lane] = lane < count ? from[lane] : 0.0F;
  return v;
#endif
}

/// Writes the first `count` lanes. Without AVX-512 it goes by halves, since AMD's masked store is slow.
template <uint32_t kCount = kLanes>
HASHBAG_SHARED void store_first(float* to, typename Lanes<kCount>::Floats v, uint32_t count) {
#ifdef HASHBAG_AVX512
  _mm512_mask_storeu_ps(to, static_cast<__mmask16>((1U << count) - 1), v);
#else
  if constexpr (kCount == 4) {
    if (count == 4) {
      __builtin_memcpy(to, &v, sizeof v);
      return;
    }
    to[0] = v[0];
    if (count > 1) to[1] = v[1];
    if (count > 2) to[2] = v[2];
  } else {
    auto rest = half<kCount, false>(v);
    if (count > kCount / 2) {
      __builtin_memcpy(to, &rest, sizeof rest);
      to += kCount / 2;
      count -= kCount / 2;
      rest = half<kCount, true>(v);
    }
    store_first<kCount / 2>(to, rest, count);
  }
#endif
}

/// What the shared rules in core/ need of a number type.
struct Math {
  using Floats = Vec;
  using Words = HASHBAG_VARIANT::Words;

  /// For values below 2^31.
  static HASHBAG_SHARED Vec to_floats(Words words) {
    return __builtin_convertvector(__builtin_bit_cast(Ints, words), Vec);
  }
  static HASHBAG_SHARED float sqrt(float x) { return __builtin_sqrtf(x); }
  static HASHBAG_SHARED Vec sqrt(Vec v) {
#if defined(HASHBAG_AVX512)
    return _mm512_maskz_sqrt_ps(0xFFFF, v);
#elif defined(HASHBAG_AVX2)
    return _mm256_sqrt_ps(v);
#elif HASHBAG_LANES == 4 && defined(__SSE2__)
    return _mm_sqrt_ps(v);
#elif HASHBAG_LANES == 4 && defined(__aarch64__)
    return vsqrtq_f32(v);
#else
    for (uint32_t lane = 0; lane < kLanes; ++lane) v[lane] = __builtin_sqrtf(v[lane]);
    return v;
#endif
  }
};

}  // namespace hashbag::HASHBAG_VARIANT
