// Adds ids to a table, and takes them out again unless it is committed. This is what lets a full table or a
// lack of memory leave every table of a step as it was.
#pragma once

#include <span>

#include "hashbag/cpu/scratch.h"
#include "hashbag/store/table.h"

namespace hashbag {

class Insertion {
 public:
  /// Has room for `most` new ids.
  Insertion(Table& table, size_t most);
  Insertion(Insertion&& other) noexcept;
  ~Insertion();

  /// Lets the table pass its `max_rows`, for a caller who is about to erase the excess.
  void lift_limit() { limit_ = kMaxRows; }

  /// Fills in each of `rows` that is kNoRow, inserting the id if it is absent. New rows hold no value yet.
  void complete(std::span<const Id> ids, Row* rows);

  /// How many ids were new.
  size_t size() const { return size_; }

  /// Gives the new rows from `begin` to `end` their initial values. Threads may do different ranges at once.
  void initialize(size_t begin, size_t end) const noexcept;

  void commit() noexcept { size_ = 0; }

 private:
  Table& table_;
  uint64_t limit_;
  Scratch<Id> ids_;
  Scratch<Row> rows_;
  size_t size_ = 0;
};

}  // namespace hashbag
