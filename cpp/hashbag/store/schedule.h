// The near-memory schedule of one table, for an owner that is idle while a batch is in the dense model. It
// sees ids only and gives work lists, which an Agenda runs and a simulator can time.
//
// Dependency-free prefetching pools early those ids of the next batch that the current one does not update.
// Fine-grained update scheduling updates first the rows that the next batch reads, and the others in the next
// idle time. Dependencies come from filters, so a few independent ids are late or urgent too; a dependent id
// is never early or deferred.
#pragma once

#include <span>

#include "hashbag/store/plan.h"

namespace hashbag {

struct ScheduleOptions {
  bool dependency_free_prefetch = true;
  bool fine_grained_updates = true;
};

/// Some of an output's ids, bag by bag, in the caller's memory.
struct ReadList {
  uint32_t* offsets;    ///< Into `positions`; one more than there are bags.
  uint32_t* positions;  ///< Within the output; needs room for all of its ids.
};

class Schedule {
 public:
  /// `current` have been read and will be updated. `next` are still to be read.
  Schedule(ScheduleOptions options, std::span<const Output* const> current,
           std::span<const Output* const> next);

  /// How many ids all of them have.
  size_t ids() const;

  /// Splits one of `next` into the ids to pool before the update, and those to add after it.
  void split_reads(const Output& next, ReadList early, ReadList late);

  /// Asks for the plan of the update, whose tasks are marked urgent or not. This must outlive the request.
  PlanRequest plan_request(uint32_t table, const TableGradient& gradient, uint64_t erasures);

 private:
  ScheduleOptions options_;
  std::vector<const Output*> current_;
  std::vector<const Output*> next_;
  std::optional<IdFilter> updated_;
  std::optional<IdFilter> read_;
};

}  // namespace hashbag
