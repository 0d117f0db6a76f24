// What local and sharded steps share at the border.
#pragma once

#include <algorithm>

#include "engine.h"

namespace hashbag::python {

/// The part of a Python optimizer that concerns one store.
struct StoreOptimizer {
  SharedStore& shared;
  Optimizer optimizer;

  /// Whether `flag` is set for the gradient of any of its tables. The caller holds the lock.
  bool any(bool TableGradient::* flag) const {
    return std::ranges::any_of(optimizer.tables(),
                               [&](uint32_t t) { return shared.store.gradients()[t].*flag; });
  }
};

/// The settings of step number `count`, from torch's parameter groups.
std::vector<Hyperparameters> read_groups(const nb::list& groups, int64_t count, double gradient_scale);

}  // namespace hashbag::python
