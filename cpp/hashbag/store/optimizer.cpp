#include "hashbag/store/optimizer.h"

#include <algorithm>
#include <cmath>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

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

void Optimizer::step(std::span<const Hyperparameters> settings) { Step(*this, settings).apply(); }

void Updates::run(size_t work) noexcept {
  const size_t first = done_;
  size_t taken = 0;
  while (!empty() && taken < work) taken += tasks_[done_++]->work;
  run(std::span(tasks_).subspan(first, done_ - first), taken);
}

void Updates::run(std::span<const Plan::Task* const> tasks, size_t work) const noexcept {
  parallel_for(tasks.size(), work, [&](size_t i, int) {
    const Plan::Task& task = *tasks[i];
    const Target& target = targets_[task.table];
    kernels().update(task.rows, algorithm_, target.coefficients, store_->table(task.table).weights().data(),
                     target.state->data());
  });
}

Step::Step(Optimizer& optimizer, std::span<const Hyperparameters> settings) : optimizer_(optimizer) {
  Store& store = optimizer.store_;
  if (settings.size() != optimizer.tables_.size()) {
    reject("there are ", settings.size(), " sets of hyperparameters for ", optimizer.tables_.size(),
           " tables");
  }
  updates_.store_ = &store;
  updates_.algorithm_ = optimizer.algorithm_;
  updates_.targets_.resize(store.tables().size());
  for (size_t i = 0; i < settings.size(); ++i) {
    const uint32_t t = optimizer.tables_[i];
    settings[i].validate(store.table(t).config().name);
    updates_.targets_[t] = {coefficients(optimizer.algorithm_, settings[i], store.gradients()[t].scale),
                            optimizer.states_[i]};
  }
  updates_.plans_ = store.take_plans(optimizer.tables_);
  insert_new_ids();
  urgent_.reserve(2 * settings.size());
  for (const SharedPlan& plan : updates_.plans_) {
    if (!plan->tasks.empty())
      updates_.targets_[plan->table].state->grow(store.table(plan->table).weights().rows());
    for (const Plan::Task& task : plan->tasks) {
      (task.urgent ? urgent_ : updates_.tasks_).push_back(&task);
      urgent_work_ += task.urgent ? task.work : 0;
    }
  }
}

void Step::insert_new_ids() {
  std::vector<size_t> firsts;  // of each table's insertions, which one thread runs
  for (const SharedPlan& plan : updates_.plans_) {
    Table& table = optimizer_.store_.table(plan->table);
    for (const Plan::Part& part : plan->parts) {
      if (part.unplaced == 0) continue;
      if (insertions_.empty() || &insertions_.back().table() != &table) firsts.push_back(insertions_.size());
      insertions_.emplace_back(table, std::span(part.ids, part.distinct), part.rows);
      unplaced_ += part.unplaced;
    }
  }
  firsts.push_back(insertions_.size());
  parallel_for(firsts.size() - 1, 2 * unplaced_, [&](size_t t, int) {
    for (size_t i = firsts[t]; i < firsts[t + 1]; ++i)
      insertions_[i].run(insertions_[i].table().config().own_limit());
  });
}

Updates Step::apply_urgent() noexcept {
  Store& store = optimizer_.store_;
  parallel_for(insertions_.size(), unplaced_, [&](size_t i, int) { insertions_[i].initialize(); });
  for (Insertion& insertion : insertions_) insertion.commit();
  updates_.run(urgent_, urgent_work_);
  for (const SharedPlan& plan : updates_.plans_) {
    if (!plan->tasks.empty()) store.table(plan->table).touch();
    store.drop_gradient(plan->table);
  }
  return std::move(updates_);
}

}  // namespace hashbag
