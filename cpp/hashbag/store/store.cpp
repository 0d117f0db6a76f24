#include "hashbag/store/store.h"

#include <numeric>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"
#include "hashbag/store/reach.h"

namespace hashbag {

Store::Store(std::vector<TableConfig> configs, uint64_t seed, size_t cache_bytes)
    : gradients_(configs.size()), plans_(configs.size()), cache_bytes_(cache_bytes) {
  kernels();  // so that a bad HASHBAG_SIMD is refused here
  validate(configs);
  tables_.reserve(configs.size());
  for (TableConfig& config : configs) tables_.emplace_back(std::move(config), seed);
  start_cache();
}

Store::Store(const Store& other)
    : tables_(other.tables_),
      gradients_(tables_.size()),
      plans_(tables_.size()),
      cache_bytes_(other.cache_bytes_),
      cache_device_(other.cache_device_) {
  for (Table& table : tables_) table.make_room();
  start_cache();
}

Store::~Store() {
  plans_.clear();
  gradients_.clear();
  release_scratch();
}

void Store::start_cache() {
  std::vector<RowValues*> slower;
  for (Table& table : tables_) {
    const Memory::Kind kind = table.config().memory.kind;
    if (table.config().cacheable && kind != Memory::Kind::kDevice &&
        (cache_device_ || kind != Memory::Kind::kHeap))
      slower.push_back(&table.values());
  }
  if (cache_bytes_ > 0 && !slower.empty())
    cache_ = std::make_unique<Cache>(cache_bytes_, cache_device_, slower);
}

void Store::stop_cache() {
  if (cache_) cache_->flush();
  cache_.reset();
}

void Store::require_no_gradient(size_t t) {
  if (gradients_.at(t).present)
    reject<std::runtime_error>("table \"", tables_[t].config().name,
                               "\" cannot move while it has a gradient; call step or zero_grad first");
  drop_plan(t);
}

void Store::move(size_t t, const Memory& memory) {
  if (table(t).config().memory == memory) return;
  require_no_gradient(t);
  stop_cache();
  try {
    tables_[t].move(memory);
  } catch (...) {
    start_cache();
    throw;
  }
  start_cache();
}

void Store::move_cache(const std::shared_ptr<Device>& device) {
  if (device == cache_device_) return;
  for (size_t t = 0; cache_bytes_ > 0 && t < tables_.size(); ++t) require_no_gradient(t);
  stop_cache();
  cache_device_ = device;
  start_cache();
}

void Store::fill_cache(const Lookup& lookup) const {
  if (!cache_) return;
  std::vector<Output> current;
  for (const Output& output : lookup.outputs()) {
    if (output.found && output.erasures == tables_[output.table].erasures()) current.push_back(output);
  }
  const Reach ahead(tables_, current, Cache::Purpose::kAhead);
}

void Store::backward(const std::shared_ptr<const Lookup>& lookup, std::span<const Strided> gradients,
                     Forecast forecast) {
  lookup->check_gradients(gradients);
  if (forecast.gradient && forecast.gradient->device() != lookup->device()) forecast = {};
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
  double on_devices = 0;
  for (SharedPlan& plan : take_plans(all)) {
    const Table& table = tables_[plan->table];
    for (const Plan::Part& part : plan->parts) {  // under admission, only the ids that have rows count
      if (part.unplaced > 0 && table.config().admit_after > 0)
        table.find_absent({part.ids, part.distinct}, part.rows);
    }
    if (Device* device = table.device()) {
      const float scale = scales[plan->table] * gradients_[plan->table].scale;
      for (const Plan::Part& part : plan->parts) {
        if (part.distinct > 0)
          on_devices += device->squared_norm(plan->rows_of(part), scale, table.config().admit_after == 0);
      }
    } else {
      for (const Plan::Task& task : plan->tasks) work += tasks.emplace_back(&task)->work;
    }
    if (!plan->tasks.empty()) offer(std::move(plan));  // since a step usually follows
  }
  std::vector<double> by_task(tasks.size());
  parallel_for(tasks.size(), work / 4, [&](size_t i, int) {
    const Plan::Task& task = *tasks[i];
    by_task[i] = kernels().squared_norm(task.rows, scales[task.table] * gradients_[task.table].scale,
                                        tables_[task.table].config().admit_after == 0);
  });
  return std::accumulate(by_task.begin(), by_task.end(), on_devices);
}

std::vector<SharedPlan> Store::take_plans(std::span<const uint32_t> chosen) {
  std::vector<PlanRequest> missing;
  missing.reserve(chosen.size());
  for (const uint32_t t : chosen) {
    if (Device* device = tables_[t].device()) gradients_[t].bring_to(*device);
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
