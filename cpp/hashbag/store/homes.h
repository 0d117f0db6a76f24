// Where each row of a cached table lies in its files.
//
// Writing a row back to where it came from would dirty a whole page for it. So a row that changes in the
// cache gives up its home, and rows that leave take the empty homes in the order of the file, many to a page.
#pragma once

#include <bit>
#include <span>

#include "hashbag/core/types.h"
#include "hashbag/cpu/array.h"

namespace hashbag {

class Homes {
 public:
  /// Until then every row is at its own number.
  bool shuffled() const { return homes_.size() > 0; }
  size_t bytes() const { return homes_.bytes() + empty_.bytes(); }

  void grow(size_t rows) {
    empty_.grow(rows / 64 + 1);
    homes_.grow(rows);
  }

  Row of(Row row) const { return row < homes_.size() && homes_[row] != kNoRow ? homes_[row] : row; }
  /// `homes` may be `rows` itself.
  void locate(std::span<const Row> rows, Row* homes) const {
    for (size_t i = 0; i < rows.size(); ++i) homes[i] = of(rows[i]);
  }

  /// Threads may call it at once for different rows.
  void leave(Row row) noexcept {
    const Row home = of(row);
    __atomic_fetch_or(&empty_[home / 64], uint64_t{1} << (home % 64), __ATOMIC_RELAXED);
  }

  /// For a row that has left its home, so there is an empty one.
  void settle(Row row) noexcept {
    while (empty_[word_] == 0) word_ = word_ + 1 < empty_.size() ? word_ + 1 : 0;
    homes_[row] = static_cast<Row>(64 * word_ + static_cast<size_t>(std::countr_zero(empty_[word_])));
    empty_[word_] &= empty_[word_] - 1;
  }

 private:
  Array<Row> homes_;  ///< kNoRow for a row's own number.
  Array<uint64_t> empty_;
  size_t word_ = 0;
};

}  // namespace hashbag
