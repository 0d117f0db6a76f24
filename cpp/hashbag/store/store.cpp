#include "hashbag/store/store.h"

#include <numeric>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {

Store::Store(std::vector<TableConfig> configs, uint64_t seed)
    : gradients_(configs.size()), plans_(configs.size()) {
  kernels();  // so that a bad HASHBAG_SIMD is refused here
  validate(configs);
  tables_.reserve(configs.size());
  for (TableConfig& config : configs) tables_.emplace_back(std::move(config), seed);
}

Store::~Store() {
  plans_.clear();
  gradients_.clear();
  release_scratch();
}

void Store::backward(const std::shared_ptr<const Lookup>& lookup, std::span<const Strided> gradients,
                     Forecast forecast) {
  lookup->check_gradients(gradients);
  if (!forecast.gradient) forecast.gradient = std::make_shared<PackedGradient>(lookup);
  forecast.gradient->fill(tables_, gradients);
  keep_gradients(tables_, forecast.gradient, gradients_);
  for (SharedPlan& plan : forecast.plans) {
    if (plan->serves(gradients_[plan->table], tables_[plan->table].erasures())) offer(std::move(plan));
  }
}

void Store::drop_gradient(size_t t) {
  gradients_.at(t).clear();
  drop_plan(t);
}

void Store::scale_gradients(float scale) {
  for (TableGradient& gradient : gradients_) {
    if (gradient.present) gradient.scale *= scale;
  }
}

double Store::squared_gradient_norm(std::span<const float> scales) {
  if (scales.size() != tables_.size())
    reject("there are ", scales.size(), " scales for ", tables_.size(), " tables");
  std::vector<uint32_t> all(tables_.size());
  std::iota(all.begin(), all.end(), 0);
  std::vector<const Plan::Task*> tasks;
  size_t work = 0;
  for (SharedPlan& plan : take_plans(all)) {
    const Table& table = tables_[plan->table];
    for (const Plan::Part& part : plan->parts) {  // under admission, only the ids that have rows count
      if (part.unplaced > 0 && table.config().admit_after > 0)
        table.find_absent({part.ids, part.distinct}, part.rows);
    }
    for (const Plan::Task& task : plan->tasks) work += tasks.emplace_back(&task)->work;
    if (!plan->tasks.empty()) offer(std::move(plan));  // since a step usually follows
  }
  std::vector<double> by_task(tasks.size());
  parallel_for(tasks.size(), work / 4, [&](size_t i, int) {
    const Plan::Task& task = *tasks[i];
    by_task[i] = kernels().squared_norm(task.rows, scales[task.table] * gradients_[task.table].scale,
                                        tables_[task.table].config().admit_after == 0);
  });
  return std::accumulate(by_task.begin(), by_task.end(), 0.0);
}

std::vector<SharedPlan> Store::take_plans(std::span<const uint32_t> chosen) {
  std::vector<PlanRequest> missing;
  missing.reserve(chosen.size());
  for (const uint32_t t : chosen) {
    if (has_plan(t)) continue;
    drop_plan(t);
    missing.push_back({t, &gradients_[t], tables_[t].erasures()});
  }
  for (SharedPlan& plan : make_plans(missing)) offer(std::move(plan));
  std::vector<SharedPlan> taken;
  taken.reserve(chosen.size());
  for (const uint32_t t : chosen) taken.push_back(std::move(plans_[t]));
  return taken;
}

Forecast forecast(const std::shared_ptr<const Lookup>& lookup, const std::vector<bool>& skipped) {
  const auto gradient = std::make_shared<PackedGradient>(lookup);
  const std::vector<Output>& outputs = lookup->outputs();
  std::vector<TableGradient> expected(skipped.size());
  std::vector<PlanRequest> requests;
  for (size_t o = 0; o < outputs.size(); ++o) {
    const uint32_t t = outputs[o].table;
    if (skipped.at(t)) continue;
    if (!expected[t].present) requests.push_back({t, &expected[t], outputs[o].erasures});
    expected[t].add(PackedGradient::contribution(gradient, o));
  }
  return {gradient, make_plans(requests)};
}

}  // namespace hashbag
