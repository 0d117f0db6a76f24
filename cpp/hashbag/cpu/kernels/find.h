// The kernel that finds many ids in the index.
#pragma once

#include "hashbag/core/index_view.h"
#include "hashbag/cpu/kernels/vector.h"

namespace hashbag::HASHBAG_VARIANT {

/// Bucket::find, by vector comparison.
HASHBAG_SHARED Row match(const Bucket& bucket, Id id) {
#if defined(HASHBAG_AVX512)
  const uint32_t equal =
      _mm512_mask_cmpeq_epi64_mask(0x1F, _mm512_load_si512(&bucket), _mm512_set1_epi64(id));
#elif defined(HASHBAG_AVX2)
  const __m256i four = _mm256_load_si256(reinterpret_cast<const __m256i*>(&bucket));
  const auto equal = static_cast<uint32_t>(
      _mm256_movemask_pd(_mm256_castsi256_pd(_mm256_cmpeq_epi64(four, _mm256_set1_epi64x(id)))) |
      static_cast<int>(bucket.ids[4] == id) << 4);
#endif
#if defined(HASHBAG_AVX512) || defined(HASHBAG_AVX2)
  // The first match counts: a free slot matches id 0, but comes after the used ones.
  return bucket.rows[__builtin_ctz(equal | 0x10)] & -static_cast<Row>(equal != 0);
#else
  return bucket.find(id);
#endif
}

/// Looks in the home buckets first, behind a rolling prefetch and without a branch on the outcome. The few
/// ids that may lie further on go round again with their next bucket.
inline bool find(const IndexView& view, const Id* ids, size_t count, Row* rows) {
  constexpr uint32_t kBlock = 1024;
  constexpr uint32_t kAhead = 96;
  const IndexView index = view;
  uint32_t homes[kBlock];
  uint32_t retries[kBlock];
  bool absent = false;

  for (size_t done = 0; done < count; done += kBlock, ids += kBlock, rows += kBlock) {
    const auto block = static_cast<uint32_t>(least<size_t>(count - done, kBlock));
    uint32_t misses = 0;
    const auto aim = [&](uint32_t i) HASHBAG_INLINE_LAMBDA {
      homes[i] = index.home(ids[i]);
      __builtin_prefetch(index.buckets + homes[i]);
    };
    const auto probe = [&](uint32_t i) HASHBAG_INLINE_LAMBDA {
      const Row row = match(index.buckets[homes[i]], ids[i]);
      rows[i] = row;
      retries[misses] = i;
      misses += row == kNoRow ? 1 : 0;
    };
    const uint32_t ahead = least(block, kAhead);
    for (uint32_t i = 0; i < ahead; ++i) aim(i);
    for (uint32_t i = ahead; i < block; ++i) {
      aim(i);
      probe(i - ahead);
    }
    for (uint32_t i = block - ahead; i < block; ++i) probe(i);

    // Bounded, like IndexView::search.
    for (uint32_t round = 0; misses > 0 && round <= index.mask; ++round) {
      uint32_t further = 0;
      for (uint32_t k = 0; k < misses; ++k) {
        const uint32_t i = retries[k];
        retries[further] = i;
        further += index.buckets[homes[i]].passed != 0 ? 1 : 0;
      }
      absent |= further < misses;
      for (uint32_t k = 0; k < further; ++k) {
        uint32_t& bucket = homes[retries[k]];
        bucket = index.next(bucket);
        __builtin_prefetch(index.buckets + bucket);
      }
      misses = 0;
      for (uint32_t k = 0; k < further; ++k) probe(retries[k]);
    }
    absent |= misses > 0;
    if (block < kBlock) break;
  }
  return absent;
}

}  // namespace hashbag::HASHBAG_VARIANT
