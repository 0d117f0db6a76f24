// A lookup that an owner has been asked for, with the part of it that was pooled early. It has at most one
// output a table, in rising order of table.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "hashbag/store/lookup.h"
#include "hashbag/store/schedule.h"

namespace hashbag {

class Job {
 public:
  /// An output that does not train here is of a frozen table. See Lookup for `owner`.
  Job(std::vector<Output> outputs, std::shared_ptr<const void> owner);

  const std::shared_ptr<Lookup>& lookup() const { return lookup_; }
  const Output& output(uint32_t o) const { return lookup_->outputs()[o]; }
  std::optional<uint32_t> output_of(uint32_t table) const;

  /// Early sums of another mode are void.
  void set_training(bool training);

  /// Call before `pool_early`, which several threads may then run for different outputs.
  void make_room_for_sums();
  void pool_early(const Table& table, uint32_t o, Schedule& schedule);
  bool has_early_sums(uint32_t o) const { return states_[o].has_sums; }
  void void_early_sums(uint32_t o) { states_[o].has_sums = false; }

  /// Writes the vectors in the lookup's layout. Early sums need `precisely`.
  void pool(std::span<const Table> tables, bool precisely, float* out);

  /// Whether the next step of an output's table is expected to have a gradient from it.
  bool awaits_gradient(uint32_t o) const { return states_[o].awaits_gradient; }
  void set_awaits_gradient(uint32_t o, bool awaits) { states_[o].awaits_gradient = awaits; }

  /// Names memory for an output's gradient before it has come, so that its step can be planned.
  Contribution expected_gradient(uint32_t o);
  /// Copies `values` to that memory, if it was named and is still free.
  std::optional<Contribution> meet_expectation(uint32_t o, const float* values);

 private:
  struct State {
    bool frozen = false;
    bool has_sums = false;
    bool awaits_gradient = false;
    bool gradient_expected = false;
    bool gradient_met = false;
    ReadList late{};
    double* sums = nullptr;
  };

  std::shared_ptr<Lookup> lookup_;
  std::vector<State> states_;
  Scratch<uint32_t> lists_;
  Scratch<double> sums_;
  std::shared_ptr<PackedGradient> gradient_;
};

}  // namespace hashbag
