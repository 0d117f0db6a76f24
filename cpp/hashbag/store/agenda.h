// Runs the near-memory schedule on a store: what its owner does while idle, and what a lookup or a step may
// then leave out.
//
// No read is stale. Deferred updates touch no id of the jobs that were expected at their step, and anything
// else runs them first. Early sums leave out the ids that await a gradient, and any other write voids them.
// Nothing is pooled early or deferred in a table that evicts, is cached or is on a device.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/store/job.h"
#include "hashbag/store/step.h"

namespace hashbag {

class Agenda {
 public:
  /// Without a `schedule`, idle time only finds rows and plans steps. With one, its first half includes
  /// finding the rows and its second half the planning; and all sums are precise, so that no result depends
  /// on how much was done early.
  Agenda(Store& store, std::optional<ScheduleOptions> schedule);

  /// Announces a job that will be served later, probably in this mode.
  void expect(std::shared_ptr<Job> job, bool training);

  struct Serving {
    const Job* job;  ///< One that is expected.
    bool for_backward;
    float* out;
  };
  /// Pools jobs. Early plans count on gradients that come in the order of serving.
  void serve(std::span<const Serving> servings, bool training);

  /// Forgets a job, whether it was served or not.
  void release(const Job& job);

  /// Says that a table's next step has a gradient from `job`.
  void note_gradient(const Job& job, uint32_t table);

  /// Plans the gradients that these tables now have, where idle time has not.
  void plan(std::span<const uint32_t> tables);

  /// The two halves of a step; see Step. Only reads of the tables' sizes may come between them.
  Step begin_step(Optimizer& optimizer, std::span<const Hyperparameters> settings);
  void finish_step(Step step, std::span<const uint32_t> tables);

  /// Each does a slice of idle work, and returns false if there was none. The first takes only deferred
  /// updates.
  bool catch_up();
  bool work();

  /// Call before reading the store in any other way, or changing it.
  void settle(bool for_writing);

 private:
  struct Expected {
    std::shared_ptr<Job> job;
    bool spared = false;  ///< By the deferred updates.
  };

  Schedule schedule_of(uint32_t table) const;
  void void_early_sums(uint32_t table);
  void read_ahead(uint32_t table, Schedule& schedule);
  void fill_cache(std::span<const uint32_t> tables);
  void plan_ahead(std::span<const uint32_t> tables, std::span<Schedule> schedules);
  void make_and_offer(std::span<const uint32_t> tables, std::span<Schedule> schedules,
                      std::span<const TableGradient* const> gradients);

  Store& store_;
  ScheduleOptions options_;
  bool scheduled_;
  std::vector<Expected> expected_;
  std::vector<std::shared_ptr<Job>> awaiting_;  ///< A gradient, for some output.
  std::vector<Updates> deferred_;               ///< Each of other tables.
  std::vector<bool> to_prepare_;                ///< By table.
  /// Servings for a backward pass since the last step, and before it. A step is planned once they are equal,
  /// so that accumulated gradients are not planned over and over.
  size_t rounds_ = 0;
  size_t usual_rounds_ = 1;
};

}  // namespace hashbag
