// The kernels that handle gradients: keeping them, and summing them by row for an update or a norm.
#pragma once

#include "hashbag/cpu/kernels.h"
#include "hashbag/cpu/kernels/formats.h"

namespace hashbag::HASHBAG_VARIANT {

inline bool pack(const float* from, size_t stride, uint32_t dim, size_t count, float* to) {
  return with_shape(dim, [=](auto shape) {
    Words spoiled{};
    for (size_t i = 0; i < count; ++i) {
      shape.prefetch(from + least(i + shape.lookahead(), count - 1) * stride, shape.dim());
      shape.each([&](auto part) HASHBAG_INLINE_LAMBDA {
        const Vec values = part.load(from + i * stride);
        part.store(to + i * shape.dim(), values);
        // NOLINTNEXTLINE(misc-redundant-expression): zero, except for an infinity or a NaN
        spoiled |= __builtin_bit_cast(Words, values - values);
      });
    }
    return sum_lanes(__builtin_bit_cast(Vec, spoiled)) == 0.0F;
  });
}

/// Sums the terms of row `r`, always in the order of their occurrence. Each is scaled first, since under
/// loss scaling finite terms may have a sum that is not.
template <typename S>
HASHBAG_SHARED void sum_terms(S shape, const RowRange& range, uint32_t r, float scale,
                              typename S::Values& sum) {
  const uint32_t last = range.starts[range.count] - 1;
  const auto add = [&](uint32_t k, bool first) HASHBAG_INLINE_LAMBDA {
    S::prefetch(range.terms[least(k + shape.lookahead(), last)].gradient, shape.dim());
    const float* gradient = range.terms[k].gradient;
    const float weight = range.terms[k].weight * scale;
    shape.each([&](auto part) HASHBAG_INLINE_LAMBDA {
      const Vec values = part.load(gradient) * weight;
      sum[part.index] = first ? values : sum[part.index] + values;
    });
  };
  const uint32_t end = range.starts[r + 1];
  add(range.starts[r], true);
  for (uint32_t k = range.starts[r] + 1; k < end; ++k) add(k, false);
}

template <typename S>
HASHBAG_SHARED float sum_squares(S shape, const typename S::Values& values) {
  Vec squares{};
  shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { squares += values[part.index] * values[part.index]; });
  return sum_lanes(squares);
}

template <typename Rule, typename F, typename S>
__attribute__((noinline)) void update_rows(S shape, const RowRange range, const Coefficients c,
                                           const MatrixView rows, const MatrixView state_rows) {
  auto* const table = static_cast<typename F::Value*>(rows.data);
  auto* const states = static_cast<float*>(state_rows.data);
  const size_t dim = shape.dim();
  const size_t width = rules::state_width(Rule{}, static_cast<uint32_t>(dim));
  const float per_column = 1.0F / static_cast<float>(dim);
  const auto prefetch = [&](uint32_t r) HASHBAG_INLINE_LAMBDA {
    S::prefetch(table + range.rows[r] * rows.pitch, dim);
    if constexpr (Rule::kPerValue + Rule::kPerRow > 0)
      S::prefetch(states + range.rows[r] * state_rows.pitch, width);
  };
  for (uint32_t r = 0; r < least(shape.lookahead(), range.count); ++r) prefetch(r);

  typename S::Values gradient;
  for (uint32_t r = 0; r < range.count; ++r) {
    prefetch(least(r + shape.lookahead(), range.count - 1));
    if (range.rows[r] == kNoRow) continue;
    sum_terms(shape, range, r, c.gradient_scale, gradient);

    auto* row = table + range.rows[r] * rows.pitch;
    RowWriter<F> writer(row, c.rounding_key, range.ids + r);
    float* state = states + range.rows[r] * state_rows.pitch;
    float factor = 0.0F;
    if constexpr (Rule::kPerRow > 0) {
      factor =
          Rule::template row_factor<Math>(c, sum_squares(shape, gradient) * per_column, state[width - 1]);
    }
    shape.each([&](auto part) HASHBAG_INLINE_LAMBDA {
      Vec kept[Rule::kPerValue + 1];
      for (uint32_t k = 0; k != Rule::kPerValue; ++k) kept[k] = part.load(state + k * dim);
      const Vec weights =
          rules::updated<Rule, Math>(c, load_part<F>(part, row), gradient[part.index], kept, factor);
      writer.store(part, weights);
      for (uint32_t k = 0; k != Rule::kPerValue; ++k) part.store(state + k * dim, kept[k]);
    });
  }
}

inline void update(const RowRange& range, Algorithm algorithm, const Coefficients& coefficients,
                   MatrixView table, MatrixView state) {
  rules::visit(algorithm, [&](auto rule) {
    with_rows(table.format, range.dim, [&]<typename F>(F /*format*/, auto shape) {
      update_rows<decltype(rule), F>(shape, range, coefficients, table, state);
    });
  });
}

inline double squared_norm(const RowRange& rows, float scale, bool with_absent) {
  return with_shape(rows.dim, [range = rows, scale, with_absent](auto shape) {
    typename decltype(shape)::Values gradient;
    double total = 0;
    for (uint32_t r = 0; r < range.count; ++r) {
      if (!with_absent && range.rows[r] == kNoRow) continue;
      sum_terms(shape, range, r, scale, gradient);
      total += sum_squares(shape, gradient);
    }
    return total;
  });
}

}  // namespace hashbag::HASHBAG_VARIANT
