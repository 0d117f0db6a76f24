// The vectorised kernels, as a table of functions chosen at run time. Each runs on one thread and allocates
// nothing.
#pragma once

#include "hashbag/core/formats.h"
#include "hashbag/core/frozen.h"
#include "hashbag/core/index_view.h"
#include "hashbag/core/initial.h"
#include "hashbag/core/rules.h"
#include "hashbag/core/types.h"

namespace hashbag {

/// Rows of `width` values each.
struct MatrixView {
  void* data;
  uint32_t width;
  Format format;
  size_t pitch;  ///< Row r begins `r * pitch` values in.
};

/// Some consecutive bags of one feature, with their rows already found.
struct BagRange {
  const void* table;
  Format format = Format::kFp32;
  size_t pitch;  ///< Row r begins `r * pitch` values into the table.
  uint32_t dim;
  Bags bags;
  uint32_t first_bag;
  uint32_t end_bag;
  const Bags* mean_over = nullptr;  ///< The bags whose lengths divide the sums; null for none.
  // The next three are indexed by position within the feature.
  const Id* ids = nullptr;
  const Row* rows = nullptr;
  const float* weights = nullptr;          ///< May be null.
  const InitialValues* initial = nullptr;  ///< What an absent id reads as; null for zeros.
};

/// Some distinct rows of one table, each with the terms that add up to its gradient.
struct RowRange {
  uint32_t dim;
  uint32_t count;
  const Id* ids;  ///< Read only for 16-bit rows.
  const Row* rows;
  const uint32_t* starts;  ///< `count + 1` offsets into `terms`.
  const Term* terms;
};

struct Kernels {
  const char* name;

  /// Writes each id's row, or kNoRow, and returns whether any was absent.
  bool (*find)(const IndexView& index, const Id* ids, size_t count, Row* rows);

  /// Writes bag b's pooled vector to `out + b * stride`.
  void (*pool)(const BagRange& range, float* out, size_t stride);

  /// Sums the bags in double precision, where the order of a bag's rows does not show in the rounded result.
  /// Bag b's sum begins from `begun + b * whole_lines(dim)` if that is given. It goes to `sums` in the same
  /// layout if that is given, and otherwise to `out + b * dim`. Means are not taken.
  void (*pool_precisely)(const BagRange& range, const double* begun, double* sums, float* out);

  /// Adds to `out`, by position, the gradient of each id's weight; bag b's is at `gradient + b * stride`.
  void (*weight_gradients)(const BagRange& range, const float* gradient, size_t stride, float* out);

  /// Packs `count` vectors that lie `stride` apart, and returns whether all their values are finite.
  bool (*pack)(const float* from, size_t stride, uint32_t dim, size_t count, float* to);

  /// Gives `rows` of `table` the initial values of `ids`.
  void (*initialize)(const InitialValues& initial, const Id* ids, const Row* rows, size_t count,
                     MatrixView table);

  /// For each of `positions` in turn, sets row `rows[position]` to that position's `values`, rounded to
  /// nearest.
  void (*scatter)(const float* values, const size_t* positions, const Row* rows, size_t count, MatrixView to);

  /// Sums each row's gradient and at once applies the optimizer to the row and its state. It skips kNoRow.
  void (*update)(const RowRange& range, Algorithm algorithm, const Coefficients& coefficients,
                 MatrixView table, MatrixView state);

  /// The squared norm of the rows' summed gradients, times `scale`. Those of kNoRow count if `with_absent`.
  double (*squared_norm)(const RowRange& range, float scale, bool with_absent);

  /// Finds rows in a frozen table, and writes bag b's pooled vector to `out + b * stride`.
  void (*pool_frozen)(const FrozenRows& table, const FrozenBags& range, float* out, size_t stride);
};

/// The variant in use: the one that HASHBAG_SIMD names, or else the widest that this CPU runs.
const Kernels& kernels();

/// Switches variant for the whole process.
void use_kernels(const Kernels& variant);

}  // namespace hashbag
