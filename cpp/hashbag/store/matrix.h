// A table's weights, or one optimizer's state for it: rows of numbers that start as zeros.
#pragma once

#include <algorithm>
#include <span>

#include "hashbag/cpu/array.h"
#include "hashbag/cpu/kernels.h"

namespace hashbag {

class Matrix {
 public:
  /// It has the row of zeros, kNoRow, from the start.
  explicit Matrix(uint32_t width, Format format = Format::kFp32) : width_(width), format_(format) { grow(1); }

  /// Makes the rows below `rows` exist. Throws std::bad_alloc with nothing changed.
  void grow(size_t rows) {
    bytes_.grow(rows * row_bytes());
    rows_ = std::max(rows_, rows);
  }

  void clear(Row row) {
    if (row < rows_) std::fill_n((*this)[row], row_bytes(), std::byte{});
  }

  /// Copies rows out as they are stored. State grows only when it is written, so a row past the end is zeros.
  void gather(std::span<const Row> rows, std::byte* out) const;

  std::byte* operator[](Row row) const { return bytes_.data() + row * row_bytes(); }
  MatrixView view() const { return {bytes_.data(), width_, format_, width_}; }
  uint32_t width() const { return width_; }
  Format format() const { return format_; }
  size_t rows() const { return rows_; }
  size_t row_bytes() const { return width_ * value_bytes(format_); }

 private:
  Array<std::byte> bytes_;
  uint32_t width_;
  Format format_;
  size_t rows_ = 0;
};

}  // namespace hashbag
