#include "hashbag/store/optimizer.h"

#include <cmath>

#include "hashbag/core/errors.h"
#include "hashbag/store/step.h"

namespace hashbag {

void Hyperparameters::validate(const std::string& table) const {
  const auto check = [&](const char* name, double value, bool in_range) {
    if (!in_range || !std::isfinite(value)) reject("table \"", table, "\": ", name, " cannot be ", value);
  };
  check("lr", lr, true);  // a schedule may end a rounding error below zero
  check("eps", eps, eps >= 0);
  check("weight_decay", weight_decay, weight_decay >= 0);
  check("initial_accumulator_value", initial_accumulator, initial_accumulator >= 0);
  check("betas[0]", beta1, beta1 >= 0 && beta1 < 1);
  check("betas[1]", beta2, beta2 >= 0 && beta2 < 1);
  check("step", static_cast<double>(step), step >= 1);
}

Optimizer::Optimizer(Store& store, Algorithm algorithm, std::vector<uint32_t> tables)
    : store_(store), algorithm_(algorithm), tables_(std::move(tables)) {
  std::vector<bool> taken(store.tables().size());
  for (const uint32_t t : tables_) {
    Table& table = store.table(t);
    if (taken[t]) reject("table \"", table.config().name, "\" is given to one optimizer twice");
    taken[t] = true;
    states_.push_back(table.new_state(
        rules::visit(algorithm, [&](auto rule) { return rules::state_width(rule, table.dim()); })));
  }
}

void Optimizer::validate(std::span<const Hyperparameters> settings) const {
  if (settings.size() != tables_.size())
    reject("there are ", settings.size(), " sets of hyperparameters for ", tables_.size(), " tables");
  for (size_t i = 0; i < settings.size(); ++i) settings[i].validate(store_.table(tables_[i]).config().name);
}

void Optimizer::step(std::span<const Hyperparameters> settings) { Step(*this, settings).apply(); }

}  // namespace hashbag
