// The gradients that backward passes have left with a store's tables, until a step uses them up.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/store/layout.h"

namespace hashbag {

/// The gradient of one output of one lookup: a vector for each bag.
struct Contribution {
  std::shared_ptr<const void> owner;  ///< Keeps the next two alive.
  const Output* output;
  const float* values;
  float scale = 1.0F;
  /// Where `values` are; null for the host.
  Device* device = nullptr;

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

  void add(Contribution contribution);
  void clear();
  /// Copies to `device` the contributions that are on the host.
  void bring_to(Device& device);
};

/// A copy of the gradient of a layout's outputs, in which each table's vectors are adjacent, which keeps them
/// in cache during the update. The caller's gradient cannot be kept instead: it may share memory with a
/// parameter's, which gradient scaling rewrites.
class PackedGradient {
 public:
  explicit PackedGradient(std::shared_ptr<const Layout> layout);

  /// Copies the gradient of each output that trains. An output that no gradient reached has a null one.
  /// Throws for a table that trains but has no optimizer.
  void fill(std::span<const Table> tables, std::span<const Strided> gradients);

  Device* device() const { return device_; }
  const Layout& layout() const { return *layout_; }
  float* values(size_t o) const { return values_ + slices_[o].start; }
  bool filled(size_t o) const { return slices_[o].filled; }
  bool overflowed(size_t o) const { return slices_[o].overflowed; }

  /// What output `o` of `gradient` contributes, now or once it is filled.
  static Contribution contribution(const std::shared_ptr<PackedGradient>& gradient, size_t o) {
    return {gradient, &gradient->layout_->outputs()[o], gradient->values(o), 1.0F, gradient->device_};
  }

 private:
  struct Slice {
    size_t start = 0;
    bool filled = false;
    bool overflowed = false;
  };

  std::shared_ptr<const Layout> layout_;
  std::vector<Slice> slices_;
  size_t floats_ = 0;
  Device* device_;
  Scratch<float> on_host_;
  std::shared_ptr<std::byte> on_device_;
  float* values_;
};

/// Throws for a table that has none.
void require_optimizer(const Table& table);

/// Throws if one step would train a table on more than kMaxBatch ids.
void check_step_size(const Table& table, size_t ids);

/// Adds the filled outputs of `gradient` to their tables'. Throws with nothing changed.
void keep_gradients(std::span<const Table> tables, const std::shared_ptr<PackedGradient>& gradient,
                    std::span<TableGradient> kept);

}  // namespace hashbag
