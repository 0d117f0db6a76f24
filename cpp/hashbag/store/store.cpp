#include "hashbag/store/store.h"

#include <numeric>
#include <string_view>
#include <unordered_set>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {

Store::Store(std::vector<TableConfig> configs, uint64_t seed) : gradients_(configs.size()) {
  kernels();  // so that a bad HASHBAG_SIMD is refused here
  std::unordered_set<std::string_view> names;
  for (const TableConfig& config : configs) {
    config.validate();
    if (!names.insert(config.name).second) reject("two tables are named \"", config.name, '"');
  }
  tables_.reserve(configs.size());
  for (TableConfig& config : configs) tables_.emplace_back(std::move(config), seed);
}

Store::~Store() {
  plan_.reset();
  gradients_.clear();
  release_scratch();
}

void Store::backward(const std::shared_ptr<const Lookup>& lookup, std::span<const Strided> gradients) {
  plan_.reset();
  keep_gradients(tables_, lookup, gradients, gradients_);
}

void Store::drop_gradient(size_t t) {
  plan_.reset();
  gradients_.at(t).clear();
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
  const Plan& plan = plan_.emplace(take_plan(all));
  std::vector<double> by_task(plan.tasks().size());
  parallel_for(by_task.size(), plan.work() / 4, [&](size_t i, int) {
    const Plan::Task& task = plan.tasks()[i];
    by_task[i] = kernels().squared_norm(task.rows, scales[task.table] * gradients_[task.table].scale);
  });
  return std::accumulate(by_task.begin(), by_task.end(), 0.0);
}

Plan Store::take_plan(std::span<const uint32_t> chosen) {
  std::optional<Plan> plan = std::exchange(plan_, std::nullopt);
  if (plan && plan->serves(tables_, chosen)) return std::move(*plan);
  plan.reset();
  return {tables_, gradients_, chosen};
}

}  // namespace hashbag
