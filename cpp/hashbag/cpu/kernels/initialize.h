// The kernels that set whole rows: to their initial values, or to given ones.
#pragma once

#include "hashbag/cpu/kernels.h"
#include "hashbag/cpu/kernels/formats.h"

namespace hashbag::HASHBAG_VARIANT {

template <typename Part>
HASHBAG_SHARED Vec initial_part(const InitialValues& initial, uint64_t row_key, Part part) {
  return part.trim(initial.at<Math>(row_key, lane_numbers() + part.index * kLanes));
}

inline void initialize(const InitialValues& values, const Id* ids, const Row* rows, size_t count,
                       MatrixView table) {
  formats::visit(table.format, [&, initial = values]<typename F>(F /*format*/) {
    const Shape<0, false> shape{table.width};
    for (size_t i = 0; i < count; ++i) {
      const uint64_t key = initial.row_key(ids[i]);
      auto* row = static_cast<typename F::Value*>(table.data) + rows[i] * table.pitch;
      shape.each([&](auto part) HASHBAG_INLINE_LAMBDA {
        store_nearest<F>(part, row, initial_part(initial, key, part));
      });
    }
  });
}

inline void scatter(const float* values, const size_t* positions, const Row* rows, size_t count,
                    MatrixView to) {
  formats::visit(to.format, [&]<typename F>(F /*format*/) {
    const Shape<0, false> shape{to.width};
    const auto row_of = [&](size_t k) HASHBAG_INLINE_LAMBDA {
      return static_cast<typename F::Value*>(to.data) + rows[positions[k]] * to.pitch;
    };
    for (size_t k = 0; k < count; ++k) {
      shape.prefetch(row_of(least<size_t>(k + shape.lookahead(), count - 1)), shape.dim());
      const float* from = values + positions[k] * shape.dim();
      auto* row = row_of(k);
      shape.each([&](auto part) HASHBAG_INLINE_LAMBDA { store_nearest<F>(part, row, part.load(from)); });
    }
  });
}

}  // namespace hashbag::HASHBAG_VARIANT
