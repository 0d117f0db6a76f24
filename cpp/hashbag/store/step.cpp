#include "hashbag/store/step.h"

#include "hashbag/cpu/parallel.h"

namespace hashbag {

void Updates::run(size_t work) noexcept {
  const size_t first = done_;
  size_t taken = 0;
  while (!empty() && taken < work) taken += tasks_[done_++]->work;
  run(std::span(tasks_).subspan(first, done_ - first), taken);
}

void Updates::run(std::span<const Plan::Task* const> tasks, size_t work) const noexcept {
  parallel_for(tasks.size(), work, [&](size_t i, int) {
    Table& table = store_->table(tasks[i]->table);
    if (table.device() == nullptr) update(tasks[i]->table, tasks[i]->rows);
    table.note_updated(tasks[i]->rows);
  });
}

void Updates::update(uint32_t t, RowRange range) const noexcept {
  const Target& target = targets_[t];
  const RowValues& values = store_->table(t).values();
  MatrixView weights = values.weights().view();
  MatrixView state = target.state->view();
  if (const Cache* cache = values.cache()) {
    weights = cache->view(values.tenant(), values.weights());
    state = cache->view(values.tenant(), *target.state);
    range.rows = target.places + (range.rows - target.rows);
  }
  if (Device* device = values.device())
    return device->update(range, algorithm_, target.coefficients, weights, state);
  kernels().update(range, algorithm_, target.coefficients, weights, state);
}

Step::Step(Optimizer& optimizer, std::span<const Hyperparameters> settings) : optimizer_(optimizer) {
  Store& store = optimizer.store_;
  optimizer.validate(settings);
  updates_.store_ = &store;
  updates_.algorithm_ = optimizer.algorithm_;
  updates_.targets_.resize(store.tables().size());
  for (size_t i = 0; i < settings.size(); ++i) {
    const uint32_t t = optimizer.tables_[i];
    updates_.targets_[t] = {coefficients(optimizer.algorithm_, settings[i],
                                         store.table(t).initial().table_key, store.gradients()[t].scale),
                            optimizer.states_[i]};
  }
  updates_.plans_ = store.take_plans(optimizer.tables_);
  prepare_turnovers();
  urgent_.reserve(2 * settings.size());
  for (const SharedPlan& plan : updates_.plans_) {
    const Table& table = store.table(plan->table);
    if (!plan->tasks.empty()) updates_.targets_[plan->table].state->grow(table.weights().rows());
    for (const Plan::Task& task : plan->tasks) {
      const bool urgent = task.urgent || !table.can_wait();
      (urgent ? urgent_ : updates_.tasks_).push_back(&task);
      urgent_work_ += urgent ? task.work : 0;
    }
  }
  fill_cache();
}

void Step::prepare_turnovers() {
  Store& store = optimizer_.store_;
  for (const SharedPlan& plan : updates_.plans_) {
    const size_t work = Turnover::work(store.table(plan->table), *plan);
    if (work == 0 || !store.gradients()[plan->table].present) continue;
    turnovers_.reserve(updates_.plans_.size());
    turnovers_.emplace_back(store.table(plan->table), *plan);
    turnover_work_ += work;
    any_device_ |= store.table(plan->table).weights().device() != nullptr;
  }
  const SerialIf serial(any_device_);
  parallel_for(turnovers_.size(), 2 * turnover_work_, [&](size_t t, int) { turnovers_[t].prepare(); });
  std::vector<const Insertion*> insertions;
  for (const Turnover& turnover : turnovers_) {
    for (const Insertion& insertion : turnover.insertions()) insertions.push_back(&insertion);
  }
  parallel_for(insertions.size(), turnover_work_, [&](size_t i, int) { insertions[i]->initialize(); });
}

void Step::fill_cache() {
  Cache* cache = nullptr;
  std::vector<Cache::Need> needs;
  for (const SharedPlan& plan : updates_.plans_) {
    const RowValues& values = optimizer_.store_.table(plan->table).values();
    if (values.cache() == nullptr || plan->parts.empty()) continue;
    cache = values.cache();
    const Row* const first = plan->parts.front().rows;
    const Plan::Part& last = plan->parts.back();
    Row* const places = places_.emplace_back(static_cast<size_t>(last.rows - first) + last.distinct).data();
    updates_.targets_[plan->table].rows = first;
    updates_.targets_[plan->table].places = places;
    for (const Plan::Part& part : plan->parts)
      needs.push_back({values.tenant(), {part.rows, part.distinct}, places + (part.rows - first)});
  }
  if (cache != nullptr) cache->fill(needs, Cache::Purpose::kUpdate);
}

Updates Step::apply_urgent() noexcept {
  Store& store = optimizer_.store_;
  for (const SharedPlan& plan : updates_.plans_) {
    if (store.gradients()[plan->table].present) store.table(plan->table).advance();
    if (!plan->tasks.empty()) store.table(plan->table).touch();
    store.drop_gradient(plan->table);
  }
  for (const SharedPlan& plan : updates_.plans_) {
    if (store.table(plan->table).device() == nullptr) continue;
    for (const Plan::Part& part : plan->parts) {
      if (part.distinct > 0) updates_.update(plan->table, plan->rows_of(part));
    }
  }
  updates_.run(urgent_, urgent_work_);
  const SerialIf serial(any_device_);
  parallel_for(turnovers_.size(), turnover_work_, [&](size_t t, int) { turnovers_[t].finish(); });
  return std::move(updates_);
}

}  // namespace hashbag
