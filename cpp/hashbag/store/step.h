// One step of an optimizer: all that can fail first, and then the updates.
#pragma once

#include "hashbag/store/optimizer.h"
#include "hashbag/store/turnover.h"

namespace hashbag {

/// Updates whose rows exist and whose coefficients are fixed, so that they can run at any time and in any
/// order.
class Updates {
 public:
  bool empty() const { return done_ == tasks_.size(); }
  bool touches(uint32_t table) const { return !empty() && targets_[table].state != nullptr; }

  /// Runs tasks until they have cost about `work`.
  void run(size_t work = SIZE_MAX) noexcept;

 private:
  friend class Step;

  struct Target {
    Coefficients coefficients{};
    std::shared_ptr<Matrix> state;
    /// Of a cached table: what stands for each of its plan's rows, the first of which is at `rows`.
    const Row* rows = nullptr;
    const Row* places = nullptr;
  };

  void run(std::span<const Plan::Task* const> tasks, size_t work) const noexcept;
  void update(uint32_t t, RowRange range) const noexcept;

  Store* store_ = nullptr;
  Algorithm algorithm_{};
  std::vector<SharedPlan> plans_;
  std::vector<Target> targets_;  ///< By table of the store.
  std::vector<const Plan::Task*> tasks_;
  size_t done_ = 0;
};

/// A step in two halves, so that several stores can take one together or not at all. Construction does all
/// that can fail, and is undone unless it is applied.
class Step {
 public:
  Step(Optimizer& optimizer, std::span<const Hyperparameters> settings);

  void apply() noexcept { apply_urgent().run(); }

  /// Returns the updates that the plans let wait. They must run before anything else touches their rows.
  /// Those of a table that cannot wait never do.
  Updates apply_urgent() noexcept;

 private:
  void prepare_turnovers();
  void fill_cache();

  Optimizer& optimizer_;
  Updates updates_;
  std::vector<const Plan::Task*> urgent_;
  size_t urgent_work_ = 0;
  std::vector<Turnover> turnovers_;
  std::vector<Scratch<Row>> places_;
  bool any_device_ = false;
  size_t turnover_work_ = 0;
};

}  // namespace hashbag
