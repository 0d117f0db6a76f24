// The gradients that backward passes have left with a store's tables, until a step uses them up.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/store/lookup.h"

namespace hashbag {

/// The gradient of one output of one lookup: a vector for each bag.
struct Contribution {
  std::shared_ptr<const void> owner;  ///< Keeps the next two alive.
  const Lookup::Output* output;
  const float* values;
  float scale = 1.0F;

  /// Calls `body(position, term)` for each id of the given bags.
  template <typename Body>
  void for_each_term(uint32_t first_bag, uint32_t end_bag, const Body& body) const {
    const Bags bags = output->bags;
    const size_t dim = output->dim;
    const float* weights = output->weights;
    const bool mean = output->mean;
    const float whole = scale;
    const float* gradient = values + first_bag * dim;
    if (bags.offsets == nullptr && bags.length == 1 && weights == nullptr) {
      for (uint32_t i = first_bag; i < end_bag; ++i, gradient += dim) body(i, Term{gradient, whole});
      return;
    }
    uint32_t i = bags.begin(first_bag);
    for (uint32_t bag = first_bag; bag < end_bag; ++bag, gradient += dim) {
      const uint32_t end = bags.begin(bag + 1);
      const float share = mean ? whole / static_cast<float>(end - i) : whole;
      for (; i < end; ++i) body(i, Term{gradient, weights != nullptr ? weights[i] * share : share});
    }
  }
};

/// What one table has been given since its last step.
struct TableGradient {
  std::vector<Contribution> contributions;
  size_t ids = 0;
  /// Applies to the sum of the contributions.
  float scale = 1.0F;
  /// A backward pass has reached the table, if only with empty bags.
  bool present = false;
  /// Some value is infinite or NaN.
  bool overflowed = false;

  void clear();
};

/// Copies `gradients`, one for each output of `lookup`, to the tables that train. An output that no
/// gradient reached has a null one. Throws with nothing changed.
void keep_gradients(std::span<const Table> tables, const std::shared_ptr<const Lookup>& lookup,
                    std::span<const Strided> gradients, std::span<TableGradient> kept);

}  // namespace hashbag
