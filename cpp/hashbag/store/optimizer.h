// An optimizer for some of a store's tables.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/core/hyperparameters.h"
#include "hashbag/store/store.h"

namespace hashbag {

/// Owns the per-row state. The store must outlive it.
class Optimizer {
 public:
  Optimizer(Store& store, Algorithm algorithm, std::vector<uint32_t> tables);

  /// Uses up the tables' gradients, with one set of hyperparameters for each table. Throws with nothing
  /// changed and the gradients kept.
  void step(std::span<const Hyperparameters> settings);

  /// Throws std::invalid_argument unless a step can take `settings`.
  void validate(std::span<const Hyperparameters> settings) const;

  Algorithm algorithm() const { return algorithm_; }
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
