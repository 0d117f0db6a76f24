// A group of tables that are looked up together, and the gradients that they have been given.
//
// As with the standard containers, const calls may run at the same time, and any other needs the store to
// itself. Optimizers count as part of their store.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/store/lookup.h"
#include "hashbag/store/plan.h"

namespace hashbag {

/// Where a lookup's gradient will be kept, and the plans of a step on that gradient alone.
struct Forecast {
  std::shared_ptr<PackedGradient> gradient;
  std::vector<SharedPlan> plans;
};

class Store {
 public:
  /// `cache_bytes` is the budget of a cache for the tables that are slower than the model's own memory.
  explicit Store(std::vector<TableConfig> configs, uint64_t seed = 0, size_t cache_bytes = 0);
  /// Copies the tables' rows, but no gradient.
  Store(const Store& other);
  ~Store();

  std::span<const Table> tables() const { return tables_; }
  Table& table(size_t t) { return tables_.at(t); }
  const Table& table(size_t t) const { return tables_.at(t); }

  /// For batches whose keys come in this order.
  Wiring wire(std::vector<std::string> keys) const { return {tables_, std::move(keys)}; }

  Wiring wire(std::vector<std::string> keys, std::span<const uint32_t> chosen) const {
    return {tables_, std::move(keys), chosen};
  }

  /// Moves a table's weights and state. Each of these throws if a table that it concerns has a gradient.
  void move(size_t t, const Memory& memory);
  /// Says where the model is; null for the host. On a device the cache serves all tables that are not there,
  /// and on the host those in NUMA nodes and files.
  void move_cache(const std::shared_ptr<Device>& device);
  /// Brings a later lookup's rows into the cache, if they fit and are still those that it found.
  void fill_cache(const Lookup& lookup) const;

  /// Never changes a table.
  std::shared_ptr<Lookup> lookup(const Wiring& wiring, const Batch& batch, LookupOptions options) const {
    auto done = std::make_shared<Lookup>(tables_, wiring, batch, options);
    done->run(tables_, options.training);
    return done;
  }

  /// Keeps a copy of the gradient of each of a lookup's outputs for the next step. An output that no gradient
  /// reached has a null one. Throws with nothing changed.
  void backward(const std::shared_ptr<const Lookup>& lookup, std::span<const Strided> gradients,
                Forecast forecast = {});

  TableGradient& gradient(size_t t) { return gradients_.at(t); }
  std::span<const TableGradient> gradients() const { return gradients_; }
  void drop_gradient(size_t t);
  void scale_gradients(float scale);

  /// The squared norm of all rows' summed gradients, each table's times its scale.
  double squared_gradient_norm(std::span<const float> scales);

  /// Leaves a plan for its table's next step, which uses it if the gradient turns out to be the plan's.
  void offer(SharedPlan plan) { plans_[plan->table] = std::move(plan); }
  bool holds_plan(size_t t) const { return plans_[t] != nullptr; }
  /// One that serves the gradient as it is now.
  bool has_plan(size_t t) const {
    return plans_[t] && plans_[t]->serves(gradients_[t], tables_[t].erasures());
  }
  void drop_plan(size_t t) { plans_[t].reset(); }

  /// The plans of the tables `chosen`, for their update.
  std::vector<SharedPlan> take_plans(std::span<const uint32_t> chosen);

 private:
  void start_cache();
  void stop_cache();
  void require_no_gradient(size_t t);

  std::vector<Table> tables_;
  std::vector<TableGradient> gradients_;
  std::vector<SharedPlan> plans_;
  size_t cache_bytes_;
  std::shared_ptr<Device> cache_device_;
  std::unique_ptr<Cache> cache_;
};

/// Plans the step of a lookup whose rows have been found, for the tables that are not `skipped`. It reads no
/// table, so any thread can run it.
Forecast forecast(const std::shared_ptr<const Lookup>& lookup, const std::vector<bool>& skipped);

}  // namespace hashbag
