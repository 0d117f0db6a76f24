// Sets rows by id, in two halves, so that several tables can be set together or not at all. Construction
// does all that can fail, and is undone unless `apply` follows.
#pragma once

#include <span>
#include <vector>

#include "hashbag/store/insertion.h"

namespace hashbag {

class Assignment {
 public:
  /// What becomes of the table's other ids.
  enum class Others : uint8_t { kStay, kGo };

  /// `to` is the table's weights, or an optimizer's state for it. Absent ids are inserted; ids that were
  /// there keep their optimizer state.
  Assignment(Table& table, std::span<const Id> ids, Matrix& to, Others others);

  /// Takes one row of `to.width()` values for each id. Of duplicates the last wins.
  void apply(const float* values) noexcept;

 private:
  void list_others();

  Table& table_;
  Matrix& to_;
  size_t count_;
  Scratch<Row> rows_;
  Scratch<Row> homes_;
  Insertion insertion_;
  std::vector<Id> others_;
};

/// Throws unless a table can hold exactly `ids`.
void check_replacement(const TableConfig& config, std::span<const Id> ids);

}  // namespace hashbag
