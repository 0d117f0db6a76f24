// A table's weights, or one optimizer's state for it: rows of numbers that start as zeros, in any memory.
#pragma once

#include <algorithm>
#include <span>

#include "hashbag/store/memory.h"

namespace hashbag {

/// Device::get and Device::put, where a null `device` is the host.
void get_rows(Device* device, MatrixView from, std::span<const Row> rows, std::byte* values);
void put_rows(Device* device, MatrixView to, std::span<const Row> rows, const std::byte* values) noexcept;

class Matrix {
 public:
  /// It has the row of zeros, kNoRow, from the start.
  explicit Matrix(uint32_t width, Format format = Format::kFp32, Memory memory = {})
      : block_(std::move(memory)), width_(width), format_(format) {
    grow(1);
  }
  Matrix(const Matrix& other, Memory memory);
  Matrix(Matrix&&) noexcept = default;
  Matrix& operator=(Matrix&&) noexcept = default;

  /// Each throws as Block::reserve does. The first only makes room, and the second makes the rows exist.
  void reserve(size_t rows) { block_.reserve(rows * row_bytes()); }
  void grow(size_t rows) {
    reserve(rows);
    rows_ = std::max(rows_, rows);
  }

  /// Copies rows out as they are stored. State grows only when it is written, so a row past the end is zeros.
  void gather(std::span<const Row> rows, std::byte* out) const;
  /// The same as fp32.
  void read(std::span<const Row> rows, float* out) const;
  /// The reverse of `gather`, for distinct rows. Those past the end must be given zeros.
  void put(std::span<const Row> rows, const std::byte* values) const noexcept;
  void clear(std::span<const Row> rows) noexcept;
  /// As Kernels::scatter, for at most kMostScattered positions.
  void scatter(const float* values, std::span<const size_t> positions, const Row* rows) noexcept;
  static constexpr size_t kMostScattered = 2048;
  void initialize(const InitialValues& initial, const Id* ids, const Row* rows, size_t count) noexcept;

  MatrixView view() const { return {block_.data(), width_, format_, width_}; }
  const Memory& memory() const { return block_.memory(); }
  Device* device() const { return memory().device.get(); }
  uint32_t width() const { return width_; }
  Format format() const { return format_; }
  size_t rows() const { return rows_; }
  /// The rows that there is room for.
  size_t capacity() const { return width_ == 0 ? SIZE_MAX : block_.bytes() / row_bytes(); }
  size_t row_bytes() const { return width_ * value_bytes(format_); }

 private:
  /// Calls `body(first, some)` for runs of `rows`, in which those past the end have become kNoRow.
  template <typename Body>
  void for_existing(std::span<const Row> rows, const Body& body) const;

  Block block_;
  uint32_t width_;
  Format format_;
  size_t rows_ = 0;
};

}  // namespace hashbag
