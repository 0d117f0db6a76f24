// An optimizer for some of a store's tables.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/core/rules.h"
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

}  // namespace hashbag
