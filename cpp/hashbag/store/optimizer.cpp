#include "hashbag/store/optimizer.h"

#include <algorithm>
#include <cmath>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

void validate(const Hyperparameters& h, const std::string& table) {
  const auto check = [&](const char* name, double value, bool in_range) {
    if (!in_range || !std::isfinite(value)) reject("table \"", table, "\": ", name, " cannot be ", value);
  };
  check("lr", h.lr, true);  // a schedule may end a rounding error below zero
  check("eps", h.eps, h.eps >= 0);
  check("weight_decay", h.weight_decay, h.weight_decay >= 0);
  check("initial_accumulator_value", h.initial_accumulator, h.initial_accumulator >= 0);
  check("betas[0]", h.beta1, h.beta1 >= 0 && h.beta1 < 1);
  check("betas[1]", h.beta2, h.beta2 >= 0 && h.beta2 < 1);
  check("step", static_cast<double>(h.step), h.step >= 1);
}

Coefficients coefficients(Algorithm algorithm, const Hyperparameters& h, float clipped) {
  const bool is_adam = algorithm == Algorithm::kAdam || algorithm == Algorithm::kRowwiseAdam;
  const auto bias = [&](double beta) {
    return is_adam ? 1 - std::pow(beta, static_cast<double>(h.step)) : 1;
  };
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {.gradient_scale = narrow(h.gradient_scale * clipped),
          .kept = narrow(1 - h.lr * h.weight_decay),
          .rate = narrow(h.lr / bias(h.beta1)),
          .eps = narrow(h.eps),
          .initial_accumulator = narrow(h.initial_accumulator),
          .beta1 = narrow(h.beta1),
          .rest1 = narrow(1 - h.beta1),
          .beta2 = narrow(h.beta2),
          .rest2 = narrow(1 - h.beta2),
          .correction2 = narrow(1 / bias(h.beta2))};
}

}  // namespace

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

void Optimizer::step(std::span<const Hyperparameters> settings) { Step(*this, settings).apply(); }

Step::Step(Optimizer& optimizer, std::span<const Hyperparameters> settings)
    : optimizer_(optimizer),
      plan_(optimizer.store_.take_plan(optimizer.tables_)),
      targets_(optimizer.store_.tables().size()) {
  Store& store = optimizer.store_;
  if (settings.size() != optimizer.tables_.size()) {
    reject("there are ", settings.size(), " sets of hyperparameters for ", optimizer.tables_.size(),
           " tables");
  }
  for (size_t i = 0; i < settings.size(); ++i) {
    const uint32_t t = optimizer.tables_[i];
    validate(settings[i], store.table(t).config().name);
    targets_[t] = {coefficients(optimizer.algorithm_, settings[i], store.gradients()[t].scale),
                   optimizer.states_[i].get()};
  }
  insert_new_ids();
  for (const Plan::Part& part : plan_.parts())
    targets_[part.table].state->grow(store.table(part.table).weights().rows());
}

void Step::insert_new_ids() {
  std::vector<size_t> firsts;  // of each table's insertions, which one thread runs
  for (const Plan::Part& part : plan_.parts()) {
    if (part.unplaced == 0) continue;
    Table& table = optimizer_.store_.table(part.table);
    if (insertions_.empty() || &insertions_.back().table() != &table) firsts.push_back(insertions_.size());
    insertions_.emplace_back(table, std::span(part.ids, part.distinct), part.rows);
    unplaced_ += part.unplaced;
  }
  firsts.push_back(insertions_.size());
  parallel_for(firsts.size() - 1, 2 * unplaced_, [&](size_t t, int) {
    for (size_t i = firsts[t]; i < firsts[t + 1]; ++i) insertions_[i].run(insertions_[i].table().max_rows());
  });
}

void Step::apply() noexcept {
  Store& store = optimizer_.store_;
  parallel_for(insertions_.size(), unplaced_, [&](size_t i, int) { insertions_[i].initialize(); });
  for (Insertion& insertion : insertions_) insertion.commit();

  parallel_for(plan_.tasks().size(), plan_.work(), [&](size_t i, int) {
    const Plan::Task& task = plan_.tasks()[i];
    const Target& target = targets_[task.table];
    kernels().update(task.rows, optimizer_.algorithm_, target.coefficients,
                     store.table(task.table).weights().data(), target.state->data());
  });
  for (const Plan::Part& part : plan_.parts()) store.table(part.table).touch();
  for (const uint32_t t : optimizer_.tables_) store.drop_gradient(t);
}

}  // namespace hashbag
