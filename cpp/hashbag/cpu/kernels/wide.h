// A vector's lanes in double precision, as two vectors of the native size.
#pragma once

#include "hashbag/cpu/kernels/vector.h"

namespace hashbag::HASHBAG_VARIANT {

struct Wide {
  // NOLINTBEGIN(modernize-use-using): as in Lanes
  typedef double Half __attribute__((vector_size(4 * kLanes)));
  typedef double Whole __attribute__((vector_size(8 * kLanes)));
  // NOLINTEND(modernize-use-using)

  Half low;
  Half high;

  static HASHBAG_SHARED Wide load(const double* from) {
    Wide wide;
    __builtin_memcpy(&wide.low, from, sizeof(Half));
    __builtin_memcpy(&wide.high, from + kLanes / 2, sizeof(Half));
    return wide;
  }

  HASHBAG_SHARED void store(double* to) const {
    __builtin_memcpy(to, &low, sizeof(Half));
    __builtin_memcpy(to + kLanes / 2, &high, sizeof(Half));
  }

  HASHBAG_SHARED void add(Vec v) {
#if defined(HASHBAG_AVX512)
    low += _mm512_maskz_cvtps_pd(0xFF, half<kLanes, false>(v));
    high += _mm512_maskz_cvtps_pd(0xFF, half<kLanes, true>(v));
#elif defined(HASHBAG_AVX2)
    low += _mm256_cvtps_pd(half<kLanes, false>(v));
    high += _mm256_cvtps_pd(half<kLanes, true>(v));
#else
    const auto wide = __builtin_bit_cast(Wide, __builtin_convertvector(v, Whole));
    low += wide.low;
    high += wide.high;
#endif
  }

  HASHBAG_SHARED Vec rounded() const {
    return __builtin_convertvector(__builtin_bit_cast(Whole, *this), Vec);
  }
};

}  // namespace hashbag::HASHBAG_VARIANT
