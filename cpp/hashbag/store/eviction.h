// When and how often each of a table's rows was used, and which rows must go first.
//
// The order is exact, and ties go by id, so row numbers never show in it. No list is kept up on each use:
// now and then a scan sorts the lowest tenth of the rows, and those used since are passed over.
#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <vector>

#include "hashbag/cpu/array.h"
#include "hashbag/cpu/kernels.h"

namespace hashbag {

/// Of one row. All zeros for a free one.
struct Use {
  static constexpr uint64_t kMaxStep = (uint64_t{1} << 40) - 1;
  static constexpr uint64_t kMaxCount = (uint64_t{1} << 23) - 1;
  /// The bits of a mark that order rows by their last step.
  static constexpr uint64_t kRecency = 2 * kMaxStep + 1;

  /// Marks order rows by their count, and then by their last step.
  static uint64_t mark_of(uint64_t step, uint64_t count) {
    return std::min(count, kMaxCount) << 41 | std::min(step, kMaxStep) << 1 | 1;
  }
  uint64_t step() const { return (mark & kRecency) >> 1; }
  uint64_t count() const { return mark >> 41; }

  uint64_t mark;
  Id id;
};

class Eviction {
 public:
  /// Throws std::bad_alloc with nothing changed.
  void grow(size_t rows);
  size_t bytes() const { return uses_.bytes() + by_recency_.bytes() + by_frequency_.bytes(); }

  const Use& operator[](Row row) const { return uses_[row]; }

  /// Follow it with `enqueue`, unless the row's mark has only risen.
  void set(Row row, Use use) noexcept { uses_[row] = use; }
  void enqueue(Row row) noexcept;

  void add(Row row, uint64_t step, uint64_t occurrences) noexcept {
    uses_[row].mark = Use::mark_of(step, uses_[row].count() + occurrences);
  }
  /// Adds a use for each term. Threads may call it at once for different rows.
  void add(const RowRange& range, uint64_t step) noexcept;

  /// Each writes the ids of the first rows to go, as many as fit, and takes those rows as free. The first
  /// gives only rows last used before `step`.
  size_t take_oldest(uint64_t step, std::span<Id> ids) noexcept;
  size_t take_rarest(std::span<Id> ids) noexcept;

 private:
  /// Holds every row up to a bound in the order of some of the marks' bits, and maybe by an outdated mark.
  class Queue {
   public:
    explicit Queue(uint64_t bits) : bits_(bits) {}

    void reserve(size_t rows);
    size_t bytes() const { return (sorted_.size() + late_.size()) * sizeof(Entry); }
    void offer(const Use& use, Row row) noexcept;
    size_t take(const Array<Use>& uses, uint64_t below, std::span<Id> ids) noexcept;

   private:
    struct Entry {
      uint64_t key;
      Id id;
      Row row;

      bool operator>(const Entry& other) const { return key != other.key ? key > other.key : id > other.id; }
    };

    void refill(const Array<Use>& uses) noexcept;

    uint64_t bits_;
    Entry bound_{};
    std::vector<Entry> sorted_;  ///< From the last scan, the first to go at the end.
    std::vector<Entry> late_;    ///< A heap of those offered since.
  };

  Array<Use> uses_;
  Queue by_recency_{Use::kRecency};
  Queue by_frequency_{UINT64_MAX};
};

}  // namespace hashbag
