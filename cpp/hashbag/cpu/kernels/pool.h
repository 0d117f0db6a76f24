// The kernels that read rows: pooling, and the gradients of per-id weights.
#pragma once

#include "hashbag/cpu/kernels.h"
#include "hashbag/cpu/kernels/initialize.h"
#include "hashbag/cpu/kernels/wide.h"

namespace hashbag::HASHBAG_VARIANT {

/// Reads the rows of a BagRange in order, behind a rolling prefetch. Unless `kInitial`, an absent id reads
/// the table's row of zeros.
template <typename F, typename S, bool kInitial>
struct RowReader {
  S shape;
  const BagRange range;
  uint32_t last;

  HASHBAG_SHARED RowReader(S row_shape, const BagRange& bags)
      : shape(row_shape), range(bags), last(bags.bags.begin(bags.end_bag) - 1) {
    const uint32_t first = range.bags.begin(range.first_bag);
    for (uint32_t i = first; i < least(first + shape.lookahead(), last + 1); ++i) prefetch(i);
  }

  HASHBAG_SHARED const typename F::Value* row_at(uint32_t i) const {
    return static_cast<const typename F::Value*>(range.table) + range.rows[i] * range.pitch;
  }
  HASHBAG_SHARED void prefetch(uint32_t i) const { S::prefetch(row_at(i), shape.dim()); }

  /// Calls `body(part, values)` for each vector of the row at position `i`.
  template <typename Body>
  HASHBAG_SHARED void read(uint32_t i, const Body& body) const {
    prefetch(least(i + shape.lookahead(), last));
    if (kInitial && range.rows[i] == kNoRow && range.initial != nullptr) {
      const InitialValues initial = *range.initial;
      const uint64_t key = initial.row_key(range.ids[i]);
      shape.each([&](auto part)
                     HASHBAG_INLINE_LAMBDA { body(part, rounded<F>(initial_part(initial, key, part))); });
    } else {
      const auto* row = row_at(i);
      shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { body(part, load_part<F>(part, row)); });
    }
  }
};

template <typename F, bool kInitial, bool kWeighted, typename S>
__attribute__((noinline)) void pool_bags(S shape, const BagRange& bags, float* out, size_t stride) {
  const RowReader<F, S, kInitial> reader(shape, bags);
  const BagRange& range = reader.range;
  const auto prefetch_out = [&](uint32_t bag) HASHBAG_INLINE_LAMBDA {
    S::prefetch(out + least(bag + shape.lookahead() / 2, range.end_bag - 1) * stride, shape.dim());
  };
  const bool mean = range.mean_over != nullptr;
  const Bags whole = mean ? *range.mean_over : Bags{};
  const auto single = [](Bags of) HASHBAG_INLINE_LAMBDA { return of.offsets == nullptr && of.length == 1; };
  if (range.weights == nullptr && single(range.bags) && single(whole)) {
    for (uint32_t bag = range.first_bag; bag < range.end_bag; ++bag) {
      prefetch_out(bag);
      reader.read(
          bag, [&](auto part, Vec values) HASHBAG_INLINE_LAMBDA { part.store(out + bag * stride, values); });
    }
    return;
  }

  typename S::Values sum;
  uint32_t i = range.bags.begin(range.first_bag);
  for (uint32_t bag = range.first_bag; bag < range.end_bag; ++bag) {
    const uint32_t end = range.bags.begin(bag + 1);
    prefetch_out(bag);
    shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { sum[part.index] = Vec{}; });
    for (; i < end; ++i) {
      const float weight = kWeighted && range.weights != nullptr ? range.weights[i] : 1.0F;
      reader.read(i, [&](auto part, Vec values)
                         HASHBAG_INLINE_LAMBDA { sum[part.index] += kWeighted ? values * weight : values; });
    }
    if (const uint32_t length = mean ? whole.length_of(bag) : 1; length > 1) {
      const auto divisor = static_cast<float>(length);
      shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { sum[part.index] /= divisor; });
    }
    shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { part.store(out + bag * stride, sum[part.index]); });
  }
}

inline void pool(const BagRange& range, float* out, size_t stride) {
  with_rows(range.format, range.dim, [&]<typename F>(F /*format*/, auto shape) {
    if (range.initial != nullptr) {
      pool_bags<F, true, true>(shape, range, out, stride);
    } else if (range.weights != nullptr) {
      pool_bags<F, false, true>(shape, range, out, stride);
    } else {
      pool_bags<F, false, false>(shape, range, out, stride);
    }
  });
}

template <typename F, bool kGeneral, typename S>
__attribute__((noinline)) void pool_wide(S shape, const BagRange& bags, const double* begun, double* sums,
                                         float* out) {
  const RowReader<F, S, kGeneral> reader(shape, bags);
  const BagRange& range = reader.range;
  const size_t pitch = whole_lines(shape.dim());
  Wide sum[sizeof(typename S::Values) / sizeof(Vec)];
  uint32_t i = range.bags.begin(range.first_bag);
  for (uint32_t bag = range.first_bag; bag < range.end_bag; ++bag) {
    shape.each([&](auto part) HASHBAG_INLINE_LAMBDA {
      sum[part.index] = begun != nullptr ? Wide::load(begun + bag * pitch + part.index * kLanes) : Wide{};
    });
    for (const uint32_t end = range.bags.begin(bag + 1); i < end; ++i) {
      const float weight = kGeneral && range.weights != nullptr ? range.weights[i] : 1.0F;
      reader.read(i, [&](auto part, Vec values)
                         HASHBAG_INLINE_LAMBDA { sum[part.index].add(kGeneral ? values * weight : values); });
    }
    shape.each([&](auto part) HASHBAG_INLINE_LAMBDA {
      if (sums != nullptr) {
        sum[part.index].store(sums + bag * pitch + part.index * kLanes);
      } else {
        part.store(out + bag * shape.dim(), sum[part.index].rounded());
      }
    });
  }
}

inline void pool_precisely(const BagRange& range, const double* begun, double* sums, float* out) {
  with_rows(range.format, range.dim, [&]<typename F>(F /*format*/, auto shape) {
    if (range.initial != nullptr || range.weights != nullptr) {
      pool_wide<F, true>(shape, range, begun, sums, out);
    } else {
      pool_wide<F, false>(shape, range, begun, sums, out);
    }
  });
}

template <typename F>
void dot_rows(const BagRange& range, const float* gradient, size_t stride, float* out) {
  const RowReader<F, Shape<0, false>, true> reader({range.dim}, range);
  for (uint32_t bag = range.first_bag; bag < range.end_bag; ++bag) {
    const uint32_t begin = range.bags.begin(bag);
    const uint32_t end = range.bags.begin(bag + 1);
    const float divisor =
        range.mean_over != nullptr ? static_cast<float>(range.mean_over->length_of(bag)) : 1.0F;
    for (uint32_t i = begin; i < end; ++i) {
      Vec dot{};
      reader.read(i, [&](auto part, Vec values)
                         HASHBAG_INLINE_LAMBDA { dot += values * part.load(gradient + bag * stride); });
      out[i] += sum_lanes(dot) / divisor;
    }
  }
}

inline void weight_gradients(const BagRange& range, const float* gradient, size_t stride, float* out) {
  formats::visit(range.format, [&]<typename F>(F /*format*/) { dot_rows<F>(range, gradient, stride, out); });
}

}  // namespace hashbag::HASHBAG_VARIANT
