// Pools from a frozen table: one loop hashes ids, fetches their records and sums the rows.
#pragma once

#include "hashbag/core/frozen.h"
#include "hashbag/cpu/kernels/formats.h"

namespace hashbag::HASHBAG_VARIANT {

template <typename T>
HASHBAG_SHARED T read_as(const std::byte* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

/// Vector `index` of a row's values or codes. Lanes past the row's end hold whatever follows it.
template <Encoding kEncoding>
HASHBAG_SHARED Vec decode(const std::byte* values, size_t index) {
  if constexpr (kEncoding == Encoding::kFp32) {
    return read_as<Vec>(values + index * sizeof(Vec));
  } else if constexpr (kEncoding == Encoding::kFp16) {
    return widen<formats::Fp16>(read_as<Halves>(values + index * sizeof(Halves)));
  } else if constexpr (kEncoding == Encoding::kInt8) {
    const std::byte* codes = values + index * kLanes;
#if defined(HASHBAG_AVX512)
    const auto wide = __builtin_bit_cast(Ints, _mm512_maskz_cvtepi8_epi32(0xFFFF, read_as<__m128i>(codes)));
#elif defined(HASHBAG_AVX2)
    const auto wide = __builtin_bit_cast(Ints, _mm256_cvtepi8_epi32(_mm_loadu_si64(codes)));
#else
    Ints wide{};
    // NOLINTNEXTLINE(bugprone-signed-char-misuse): the codes are signed numbers
    for (uint32_t lane = 0; lane < kLanes; ++lane) wide[lane] = read_as<int8_t>(codes + lane);
#endif
    return __builtin_convertvector(wide, Vec);
  } else {
    // Each lane gets the word that has its code, and moves the code to the top.
    const std::byte* codes = values + index * kLanes / 2;
    Words words = Words{} + read_as<uint32_t>(codes);
    if constexpr (kLanes > 8) words = lane_numbers() < 8 ? words : Words{} + read_as<uint32_t>(codes + 4);
    words <<= 28 - 4 * (lane_numbers() % 8);
    return __builtin_convertvector(__builtin_bit_cast(Ints, words) >> 28, Vec);
  }
}

/// What an absent id reads, in every encoding.
alignas(64) inline std::byte zero_row[sizeof(float) * kMaxDim];

/// Finds the rows of consecutive ids in a pipeline: an id's pilot is prefetched two leads before its row is
/// read, and its record one lead before.
class RecordStream {
 public:
  static constexpr size_t kRing = 64;

  struct Rings {
    uint64_t hashes[kRing];
    const std::byte* records[kRing];
  };

  HASHBAG_SHARED RecordStream(const FrozenRows& table, size_t row_size, const Id* ids, size_t begin,
                              size_t end, Rings& rings)
      : table_(table),
        ids_(ids),
        end_(end),
        bytes_(least<size_t>(sizeof(Id) + row_size, 1024)),
        straddles_(straddles(bytes_)),
        lead_(row_size <= 128   ? kRing / 2
              : row_size <= 512 ? 16
                                : 4),
        steady_end_(table.keyed() && end > 2 * lead_ ? end - 2 * lead_ : 0),
        rings_(rings) {
    for (size_t i = begin; table.keyed() && i < least(begin + 2 * lead_, end); ++i) hash(i);
    for (size_t i = begin; i < least(begin + lead_, end); ++i) locate(i);
  }

  HASHBAG_SHARED const std::byte* row(size_t i) const {
    if (__builtin_expect(i < steady_end_, true)) {
      locate_keyed(i + lead_);
      hash(i + 2 * lead_);
      // A CPU drops prefetches when it is busy with others, and a second one is cheap.
      prefetch(rings_.records[(i + lead_ / 2) % kRing]);
    } else {
      if (i + lead_ < end_) locate(i + lead_);
      if (i + lead_ / 2 < end_) prefetch(rings_.records[(i + lead_ / 2) % kRing]);
      if (!table_.keyed()) return rings_.records[i % kRing];
    }
    const std::byte* record = rings_.records[i % kRing];
    const std::byte* found = record + sizeof(Id);
    const std::byte* absent = zero_row;
    // Keeps the choice from becoming a branch, which would be mispredicted where unseen ids are common.
    asm volatile("" : "+r"(found), "+r"(absent));
    return read_as<Id>(record) == ids_[i] ? found : absent;
  }

 private:
  /// Whether such a record may touch one line more than its length needs.
  static HASHBAG_SHARED bool straddles(size_t bytes) {
    const size_t stride = stride_of(bytes);
    const size_t alignment = least<size_t>(stride & -stride, 64);
    return (bytes - 1) % 64 >= alignment;
  }

  HASHBAG_SHARED void hash(size_t i) const {
    const uint64_t mixed = rings_.hashes[i % kRing] = table_.hash.of(ids_[i]);
    __builtin_prefetch(table_.pilots + table_.hash.bucket(mixed));
  }

  HASHBAG_SHARED void locate(size_t i) const {
    if (table_.keyed()) return locate_keyed(i);
    const std::byte* record = rings_.records[i % kRing] =
        table_.records + table_.slot_of(ids_[i]) * table_.stride;
    prefetch(record);
    __builtin_prefetch(record + bytes_ - sizeof(Id) - 1);
  }

  HASHBAG_SHARED void locate_keyed(size_t i) const {
    const uint64_t mixed = rings_.hashes[i % kRing];
    const uint64_t slot = table_.hash.slot(mixed, table_.pilots[table_.hash.bucket(mixed)]);
    prefetch(rings_.records[i % kRing] = table_.records + slot * table_.stride);
  }

  HASHBAG_SHARED void prefetch(const std::byte* record) const {
    for (size_t at = 0; at < bytes_; at += 64) __builtin_prefetch(record + at);
    if (straddles_) __builtin_prefetch(record + bytes_ - 1);
  }

  const FrozenRows table_;
  const Id* ids_;
  size_t end_;
  size_t bytes_;
  bool straddles_;
  size_t lead_;
  size_t steady_end_;  // up to here, every stage has work
  Rings& rings_;
};

/// `a * b + c`, with one rounding where that is one instruction.
HASHBAG_SHARED Vec multiply_add(Vec a, float b, Vec c) {
#if defined(HASHBAG_AVX512)
  return _mm512_fmadd_ps(a, _mm512_set1_ps(b), c);
#elif defined(HASHBAG_AVX2)
  return _mm256_fmadd_ps(a, _mm256_set1_ps(b), c);
#else
  return a * b + c;
#endif
}

template <Encoding kEncoding, typename S>
__attribute__((noinline)) void pool_records(S shape, const FrozenRows& table, const FrozenBags& given,
                                            float* out, size_t stride) {
  constexpr bool kQuantised = kEncoding == Encoding::kInt8 || kEncoding == Encoding::kInt4;
  const FrozenBags range = given;
  size_t i = range.bags.begin(range.first_bag);
  RecordStream::Rings rings;
  const RecordStream stream(table, row_bytes(kEncoding, shape.dim()), range.ids, i,
                            range.bags.begin(range.end_bag), rings);
  typename S::Values sum;
  for (uint32_t bag = range.first_bag; bag < range.end_bag; ++bag) {
    S::prefetch(out + least(bag + 2, range.end_bag - 1) * stride, shape.dim());
    shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { sum[part.index] = Vec{}; });
    float bias = 0;
    for (const size_t end = range.bags.begin(bag + 1); i < end; ++i) {
      const std::byte* row = stream.row(i);
      Scaling scaling{1, 0};
      if constexpr (kQuantised) {
        scaling = {read_as<float>(row), read_as<float>(row + offsetof(Scaling, bias))};
        row += sizeof(Scaling);
      }
      if (__builtin_expect(range.weights != nullptr, false)) {
        scaling = {scaling.scale * range.weights[i], scaling.bias * range.weights[i]};
      }
      bias += scaling.bias;
      shape.each([&](auto part) HASHBAG_INLINE_LAMBDA {
        // Rows of floats round as they do in training, so that an fp32 file gives the model's very bits.
        const Vec values = decode<kEncoding>(row, part.index);
        sum[part.index] = kQuantised ? multiply_add(values, scaling.scale, sum[part.index])
                                     : sum[part.index] + values * scaling.scale;
      });
    }
    if constexpr (kQuantised) shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { sum[part.index] += bias; });
    if (const uint32_t length = range.mean ? range.bags.length_of(bag) : 1; length > 1) {
      const auto divisor = static_cast<float>(length);
      shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { sum[part.index] /= divisor; });
    }
    shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { part.store(out + bag * stride, sum[part.index]); });
  }
}

inline void pool_frozen(const FrozenRows& table, const FrozenBags& range, float* out, size_t stride) {
  with_shape<false>(table.dim, [&](auto shape) {
    switch (table.encoding) {
      case Encoding::kFp32:
        return pool_records<Encoding::kFp32>(shape, table, range, out, stride);
      case Encoding::kFp16:
        return pool_records<Encoding::kFp16>(shape, table, range, out, stride);
      case Encoding::kInt8:
        return pool_records<Encoding::kInt8>(shape, table, range, out, stride);
      case Encoding::kInt4:
        return pool_records<Encoding::kInt4>(shape, table, range, out, stride);
    }
  });
}

}  // namespace hashbag::HASHBAG_VARIANT
