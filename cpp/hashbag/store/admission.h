// How often a table's steps have seen the ids that it has not yet admitted.
//
// Counts are exact, so no id is admitted early. They are kept in two generations, and an id that is seen
// joins the young one. When that is full the old one is forgotten, which depends on neither the ids' order
// nor the index's salt.
#pragma once

#include <vector>

#include "hashbag/cpu/index.h"

namespace hashbag {

class Admission {
 public:
  /// A generation has at least this many ids.
  static constexpr size_t kLeastGeneration = size_t{1} << 20;

  struct Count {
    Id id;
    int64_t count;
    int64_t old;  ///< 0 or 1
  };

  /// Counts for one step, and takes them back unless it is committed.
  class Tally {
   public:
    explicit Tally(Admission& admission) : admission_(admission), young_(admission.young_) {}
    Tally(const Tally&) = delete;
    ~Tally();

    /// Returns the id's count so far.
    uint32_t add(Id id, uint32_t occurrences);

    /// The table has `rows` rows, and a generation grows with it.
    void commit(size_t rows) noexcept;

   private:
    Admission& admission_;
    size_t young_;
    std::vector<std::pair<Id, Row>> before_;
  };

  size_t size() const { return size_; }
  size_t bytes() const { return index_.bytes(); }
  __attribute__((always_inline)) void prefetch(Id id) const { index_.prefetch(id); }
  void forget(Id id) noexcept;

  /// As Index::scan, with `body(count)`.
  template <typename Body>
  std::optional<size_t> scan(size_t cursor, const size_t& room, const Body& body) const {
    return index_.scan(cursor, room, [&](Id id, Row entry) {
      if (entry != kNoRow) body(Count{id, entry >> 2, is_young(entry) ? 0 : 1});
    });
  }
  void restore(const Count& count);

 private:
  // In place of a row, the index holds a count, its generation and a set bit.
  Row entry_of(uint64_t count, bool young) const;
  bool is_young(Row entry) const { return entry != kNoRow && ((entry & 2) != 0) == parity_; }

  Index index_{true};
  size_t size_ = 0;
  size_t young_ = 0;
  bool parity_ = false;
};

}  // namespace hashbag
