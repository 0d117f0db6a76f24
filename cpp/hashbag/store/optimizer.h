// An optimizer for some of a store's tables, and its step.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/core/rules.h"
#include "hashbag/store/insertion.h"
#include "hashbag/store/store.h"

namespace hashbag {

/// One table's settings for one step. An algorithm ignores those that it lacks.
struct Hyperparameters {
  double lr = 0.01;
  double eps = 1e-10;
  double weight_decay = 0;
  double initial_accumulator = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  /// Counts from 1; for Adam's bias correction.
  int64_t step = 1;
  double gradient_scale = 1;

  /// Throws std::invalid_argument, naming the table and the field.
  void validate(const std::string& table) const;
};

/// Owns the per-row state. The store must outlive it.
class Optimizer {
 public:
  Optimizer(Store& store, Algorithm algorithm, std::vector<uint32_t> tables);

  /// Uses up the tables' gradients, with one set of hyperparameters for each table. Throws with nothing
  /// changed and the gradients kept.
  void step(std::span<const Hyperparameters> settings);

  const std::vector<uint32_t>& tables() const { return tables_; }

  /// The state of the `i`th of its tables, for Table::read and Assignment. See rules::state_width.
  Matrix& state(size_t i) { return *states_.at(i); }

 private:
  friend class Step;

  Store& store_;
  Algorithm algorithm_;
  std::vector<uint32_t> tables_;
  std::vector<std::shared_ptr<Matrix>> states_;
};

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
  };

  void run(std::span<const Plan::Task* const> tasks, size_t work) const noexcept;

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
  Updates apply_urgent() noexcept;

 private:
  void insert_new_ids();

  Optimizer& optimizer_;
  Updates updates_;
  std::vector<const Plan::Task*> urgent_;
  size_t urgent_work_ = 0;
  std::vector<Insertion> insertions_;
  size_t unplaced_ = 0;
};

}  // namespace hashbag
