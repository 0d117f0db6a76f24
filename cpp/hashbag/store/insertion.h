// Adds ids to a table, and takes them out again unless it is committed. This is what lets a full table or a
// lack of memory leave every table of a step as it was.
#pragma once

#include <span>

#include "hashbag/cpu/scratch.h"
#include "hashbag/store/table.h"

namespace hashbag {

class Insertion {
 public:
  /// `ids` and `rows`, which has one entry for each, must outlive this.
  Insertion(Table& table, std::span<const Id> ids, Row* rows);
  Insertion(Insertion&& other) noexcept;
  ~Insertion();

  /// Fills in each row that is kNoRow, inserting the id if it is absent; new rows hold no value yet. Throws
  /// TableFullError rather than take the table past `limit` rows. With `known_absent`, those ids are
  /// distinct and need no search.
  void run(uint64_t limit, bool known_absent = false);

  Table& table() const { return table_; }
  /// How many ids were new.
  size_t added() const { return added_; }

  /// Gives the new rows their initial values.
  void initialize() const noexcept;

  void commit() noexcept;

 private:
  Table& table_;
  std::span<const Id> ids_;
  Row* rows_;
  Scratch<bool> is_new_;
  size_t added_ = 0;
};

}  // namespace hashbag
