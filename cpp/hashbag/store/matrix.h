// A table's weights, or one optimizer's state for it: rows of floats that start as zeros.
#pragma once

#include <algorithm>

#include "hashbag/core/types.h"
#include "hashbag/cpu/pages.h"

namespace hashbag {

class Matrix {
 public:
  explicit Matrix(uint32_t width) : width_(width) {}
  Matrix(const Matrix& other)
      : pages_(other.pages_.copy(other.bytes())), width_(other.width_), rows_(other.rows_) {}
  Matrix(Matrix&&) noexcept = default;

  /// Makes the rows below `rows` exist. Throws std::bad_alloc with nothing changed.
  void grow(size_t rows) {
    if (rows <= rows_) return;
    pages_.reserve(rows * width_ * sizeof(float));
    rows_ = rows;
  }

  void clear(Row row) {
    if (row < rows_) std::fill_n((*this)[row], width_, 0.0F);
  }

  float* operator[](Row row) const { return data() + size_t{row} * width_; }
  float* data() const { return pages_.as<float>(); }
  uint32_t width() const { return width_; }
  size_t rows() const { return rows_; }
  size_t bytes() const { return rows_ * width_ * sizeof(float); }

 private:
  Pages pages_;
  uint32_t width_;
  size_t rows_ = 0;
};

}  // namespace hashbag
