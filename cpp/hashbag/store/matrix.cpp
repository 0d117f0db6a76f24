#include "hashbag/store/matrix.h"

#include <array>
#include <cstring>
#include <numeric>

#include "hashbag/cpu/scratch.h"

namespace hashbag {
namespace {

/// Calls `body(i, row's address, bytes)` behind a rolling prefetch.
template <typename Body>
void visit_rows(MatrixView matrix, std::span<const Row> rows, const Body& body) {
  constexpr size_t kAhead = 16, kLine = 64, kMostPrefetched = 8 * kLine;
  const size_t bytes = matrix.width * value_bytes(matrix.format);
  const size_t pitch = matrix.pitch * value_bytes(matrix.format);
  auto* const data = static_cast<std::byte*>(matrix.data);
  for (size_t i = 0; bytes > 0 && i < rows.size(); ++i) {
    const std::byte* later = data + rows[std::min(i + kAhead, rows.size() - 1)] * pitch;
    for (size_t byte = 0; byte < std::min(bytes, kMostPrefetched); byte += kLine)
      __builtin_prefetch(later + byte);
    body(i, data + rows[i] * pitch, bytes);
  }
}

}  // namespace

void get_rows(Device* device, MatrixView from, std::span<const Row> rows, std::byte* values) {
  if (rows.empty() || from.width == 0) return;
  if (device != nullptr) return device->get(from, rows, values);
  visit_rows(from, rows, [=](size_t i, const std::byte* row, size_t bytes) {
    std::memcpy(values + i * bytes, row, bytes);
  });
}

void put_rows(Device* device, MatrixView to, std::span<const Row> rows, const std::byte* values) noexcept {
  if (rows.empty() || to.width == 0) return;
  if (device != nullptr) return device->put(to, rows, values);
  visit_rows(to, rows, [=](size_t i, std::byte* row, size_t bytes) {
    if (values != nullptr) {
      std::memcpy(row, values + i * bytes, bytes);
    } else {
      std::memset(row, 0, bytes);
    }
  });
}

Matrix::Matrix(const Matrix& other, Memory memory) : Matrix(other.width_, other.format_, std::move(memory)) {
  grow(other.rows_);
  if (width_ == 0) return;
  if (Device* either = device() != nullptr ? device() : other.device()) {
    either->copy(block_.data(), other.block_.data(), rows_ * row_bytes());
  } else {
    std::memcpy(block_.data(), other.block_.data(), rows_ * row_bytes());
  }
}

template <typename Body>
void Matrix::for_existing(std::span<const Row> rows, const Body& body) const {
  std::array<Row, 4096> some;
  for (size_t first = 0; first < rows.size(); first += some.size()) {
    const size_t count = std::min(some.size(), rows.size() - first);
    for (size_t i = 0; i < count; ++i) some[i] = rows[first + i] < rows_ ? rows[first + i] : kNoRow;
    body(first, std::span(some).first(count));
  }
}

void Matrix::gather(std::span<const Row> rows, std::byte* out) const {
  for_existing(rows, [&](size_t first, std::span<Row> some) {
    get_rows(device(), view(), some, out + first * row_bytes());
  });
}

void Matrix::put(std::span<const Row> rows, const std::byte* values) const noexcept {
  for_existing(rows, [&](size_t first, std::span<Row> some) {
    put_rows(device(), view(), some, values + first * row_bytes());
  });
}

void Matrix::read(std::span<const Row> rows, float* out) const {
  if (format_ == Format::kFp32) return gather(rows, reinterpret_cast<std::byte*>(out));
  for_existing(rows, [&](size_t first, std::span<Row> some) {
    const Scratch<std::byte> stored(some.size() * row_bytes());
    get_rows(device(), view(), some, stored.data());
    std::iota(some.begin(), some.end(), 0);
    kernels().pool({.table = stored.data(),
                    .format = format_,
                    .pitch = width_,
                    .dim = width_,
                    .bags = {},
                    .first_bag = 0,
                    .end_bag = static_cast<uint32_t>(some.size()),
                    .rows = some.data()},
                   out + first * width_, width_);
  });
}

void Matrix::clear(std::span<const Row> rows) noexcept {
  for_existing(rows, [&](size_t /*first*/, std::span<Row> some) {
    put_rows(device(), view(), {some.begin(), std::remove(some.begin(), some.end(), kNoRow)}, nullptr);
  });
}

void Matrix::scatter(const float* values, std::span<const size_t> positions, const Row* rows) noexcept {
  if (device() == nullptr) return kernels().scatter(values, positions.data(), rows, positions.size(), view());
  // A device takes distinct rows as they are stored, so the last of each is converted here.
  std::array<size_t, kMostScattered> order;
  const std::span sorted(order.begin(), std::ranges::copy(positions, order.begin()).out);
  std::ranges::sort(sorted, {}, [=](size_t i) { return std::pair(rows[i], ~i); });
  std::array<std::byte, size_t{1} << 17> stored;
  std::array<Row, kMostScattered> targets;
  size_t count = 0;
  for (size_t k = 0; k < sorted.size(); ++k) {
    if (k == 0 || rows[sorted[k]] != rows[sorted[k - 1]]) {
      const size_t first = 0;
      kernels().scatter(values + sorted[k] * width_, &first, &kNoRow, 1,
                        {&stored[count * row_bytes()], width_, format_, width_});
      targets[count++] = rows[sorted[k]];
    }
    if (k + 1 == sorted.size() || (count + 1) * row_bytes() > stored.size())
      put_rows(device(), view(), {targets.data(), std::exchange(count, 0)}, stored.data());
  }
}

void Matrix::initialize(const InitialValues& initial, const Id* ids, const Row* rows, size_t count) noexcept {
  if (device() == nullptr) return kernels().initialize(initial, ids, rows, count, view());
  if (count > 0) device()->initialize(initial, ids, rows, count, view());
}

}  // namespace hashbag
