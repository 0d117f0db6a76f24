// The distinct ids among some tables' kept gradients, each with the terms that add up to its gradient.
//
// A large table is dealt into parts by a hash of the id, so that it uses every core and each part's work
// fits the cache. An id's terms stay in the order of their occurrence, and nothing here depends on the
// number of threads, so neither does any result.
#pragma once

#include <span>
#include <vector>

#include "hashbag/store/gradients.h"

namespace hashbag {

class Plan {
 public:
  struct Part {
    uint32_t table = 0;
    uint32_t distinct = 0;
    /// Rows that are kNoRow: the id was absent at its lookup, or may have lost its row since.
    uint32_t unplaced = 0;
    Id* ids = nullptr;  ///< Filled in only if some are unplaced.
    Row* rows = nullptr;
    uint32_t* starts = nullptr;
    Term* terms = nullptr;
  };

  /// Some rows of one part: the unit of parallel work.
  struct Task {
    uint32_t table;
    RowRange rows;
  };

  /// Plans the tables `chosen`, in that order.
  Plan(std::span<const Table> tables, std::span<const TableGradient> gradients,
       std::span<const uint32_t> chosen);

  /// Whether this is still the plan of `chosen`, given that their gradients have not changed.
  bool serves(std::span<const Table> tables, std::span<const uint32_t> chosen) const;

  /// Each table's parts are consecutive.
  const std::vector<Part>& parts() const { return parts_; }
  const std::vector<Task>& tasks() const { return tasks_; }
  size_t work() const { return work_; }

 private:
  void cut_tasks(std::span<const Table> tables);

  std::vector<uint32_t> chosen_;
  std::vector<uint64_t> erasures_;
  std::vector<Part> parts_;
  std::vector<Task> tasks_;
  size_t work_ = 0;
  Scratch<Id> ids_;
  Scratch<Row> rows_;
  Scratch<uint32_t> starts_;
  Scratch<Term> terms_;
};

}  // namespace hashbag
