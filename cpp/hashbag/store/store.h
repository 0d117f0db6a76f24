// A group of tables that are looked up together, and the gradients that they have been given.
//
// As with the standard containers, const calls may run at the same time, and any other needs the store to
// itself. Optimizers count as part of their store.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "hashbag/store/plan.h"

namespace hashbag {

class Store {
 public:
  explicit Store(std::vector<TableConfig> configs, uint64_t seed = 0);
  /// Copies the tables' rows, but no gradient.
  Store(const Store& other) : tables_(other.tables_), gradients_(tables_.size()) {}
  ~Store();

  std::span<const Table> tables() const { return tables_; }
  Table& table(size_t t) { return tables_.at(t); }
  const Table& table(size_t t) const { return tables_.at(t); }

  /// For batches whose keys come in this order.
  Wiring wire(std::vector<std::string> keys) const { return {tables_, std::move(keys)}; }

  /// Never changes a table.
  std::shared_ptr<Lookup> lookup(const Wiring& wiring, const Batch& batch, LookupOptions options) const {
    return std::make_shared<Lookup>(tables_, wiring, batch, options);
  }

  /// Keeps the gradient of each of a lookup's outputs for the next step; see keep_gradients.
  void backward(const std::shared_ptr<const Lookup>& lookup, std::span<const Strided> gradients);

  std::span<const TableGradient> gradients() const { return gradients_; }
  void drop_gradient(size_t t);
  void scale_gradients(float scale);

  /// The squared norm of all rows' summed gradients, each table's times its scale.
  double squared_gradient_norm(std::span<const float> scales);

  /// The plan of the tables `chosen`, for their update.
  Plan take_plan(std::span<const uint32_t> chosen);

 private:
  std::vector<Table> tables_;
  std::vector<TableGradient> gradients_;
  std::optional<Plan> plan_;  ///< Left by the norms, since a step usually follows them.
};

}  // namespace hashbag
