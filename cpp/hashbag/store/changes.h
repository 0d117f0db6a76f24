// What has happened to a table's rows since they were saved. It takes two bits a row, and the ids of the
// saved rows that have gone.
#pragma once

#include <new>
#include <span>
#include <vector>

#include "hashbag/core/types.h"
#include "hashbag/cpu/array.h"

namespace hashbag {

class Changes {
 public:
  /// `token` names the save.
  Changes(uint64_t token, size_t rows) : token_(token) { grow(rows); }

  /// Zero if the list of erased ids is incomplete for lack of memory.
  uint64_t token() const { return token_; }
  std::span<const Id> erased() const { return erased_; }
  bool changed(Row row) const { return (changed_[row / 64] & bit(row)) != 0; }

  void grow(size_t rows) {
    changed_.grow(rows / 64 + 1);
    added_.grow(rows / 64 + 1);
  }

  /// Threads may call it at once.
  void note_changed(std::span<const Row> rows) noexcept {
    for (const Row row : rows) {
      uint64_t* word = &changed_[row / 64];
      if ((__atomic_load_n(word, __ATOMIC_RELAXED) & bit(row)) == 0)
        __atomic_fetch_or(word, bit(row), __ATOMIC_RELAXED);
    }
  }

  void note_added(Row row) noexcept {
    changed_[row / 64] |= bit(row);
    added_[row / 64] |= bit(row);
  }

  void note_erased(Row row, Id id) noexcept {
    if ((added_[row / 64] & bit(row)) != 0) return;
    try {
      erased_.push_back(id);
    } catch (const std::bad_alloc&) {
      token_ = 0;
    }
  }

 private:
  static uint64_t bit(Row row) { return uint64_t{1} << (row % 64); }

  uint64_t token_;
  Array<uint64_t> changed_;
  Array<uint64_t> added_;
  std::vector<Id> erased_;
};

}  // namespace hashbag
