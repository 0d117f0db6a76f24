// What one step does to the ids of one table: it counts, admits and inserts before the update, and evicts
// after it. `prepare` does all that can fail, and is undone unless `finish` follows.
#pragma once

#include <optional>
#include <vector>

#include "hashbag/store/insertion.h"
#include "hashbag/store/plan.h"

namespace hashbag {

class Turnover {
 public:
  Turnover(Table& table, const Plan& plan) : table_(table), plan_(plan) {}

  /// Roughly, in ids. Zero if the step needs no Turnover.
  static size_t work(const Table& table, const Plan& plan);

  /// Gives rows to the plan's new ids. Under admission they stay kNoRow, since they read as zeros in this
  /// step.
  void prepare();

  /// Their rows need initial values before the update.
  std::span<const Insertion> insertions() const { return insertions_; }

  /// Call after the table's clock has advanced and, if it evicts, after all of its updates.
  void finish() noexcept;

 private:
  /// `current` says that no id has come or gone since the plan's rows were found.
  void admit(bool current);
  void evict() noexcept;

  /// Calls `body(id, row, extra)` for each id that stands for `extra` more occurrences than it has terms.
  template <typename Body>
  void for_each_repeat(const Body& body) const;

  Table& table_;
  const Plan& plan_;
  std::unique_ptr<Admission::Tally> tally_;
  std::vector<Id> admitted_;
  std::vector<Row> admitted_rows_;
  std::vector<uint32_t> admitted_counts_;
  uint64_t refused_ = 0;
  std::vector<Insertion> insertions_;
};

}  // namespace hashbag
