// The distinct ids among some tables' kept gradients, each with the terms that add up to its gradient.
//
// A large table is dealt into parts by a hash of the id, so that it uses every core and each part's work
// fits the cache. An id's terms stay in the order of their occurrence, and nothing here depends on the
// number of threads, so neither does any result.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "hashbag/cpu/filter.h"
#include "hashbag/store/gradients.h"

namespace hashbag {

struct PlanRequest {
  uint32_t table;
  /// Its values are not read, so they may still be to come.
  const TableGradient* gradient;
  /// The table's count. Rows that were found at another count are looked for again.
  uint64_t erasures;
  /// The ids whose update cannot wait; null for all.
  const IdFilter* urgent = nullptr;
};

/// The plan of one table.
struct Plan {
  struct Part {
    uint32_t distinct = 0;
    /// The first so many cannot wait.
    uint32_t urgent = 0;
    /// Rows that are kNoRow: the id was absent at its lookup, or may have lost its row since.
    uint32_t unplaced = 0;
    Id* ids = nullptr;  ///< Filled in only if some are unplaced, or for rounding 16-bit rows.
    Row* rows = nullptr;
    uint32_t* starts = nullptr;
    Term* terms = nullptr;
  };

  /// Some rows of one part: the unit of parallel work.
  struct Task {
    uint32_t table;
    bool urgent;
    size_t work;
    RowRange rows;
  };

  /// A whole part, for a device.
  RowRange rows_of(const Part& part) const {
    return {contributions.front().output->dim, part.distinct, part.ids, part.rows, part.starts, part.terms};
  }

  /// Whether this is the plan of `gradient`, in a table with this count of erasures.
  bool serves(const TableGradient& gradient, uint64_t erasures_now) const;

  uint32_t table = 0;
  uint64_t erasures = 0;
  /// At this version of the table, the ids without rows are absent.
  std::optional<uint64_t> found_at{};
  std::span<const Contribution> contributions{};
  std::span<const Part> parts{};
  std::span<const Task> tasks{};
};

/// It keeps its gradients alive.
using SharedPlan = std::shared_ptr<const Plan>;

/// One plan for each request.
std::vector<SharedPlan> make_plans(std::span<const PlanRequest> requests);

}  // namespace hashbag
