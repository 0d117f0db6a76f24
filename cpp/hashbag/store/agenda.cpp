#include "hashbag/store/agenda.h"

#include <algorithm>

#include "hashbag/store/reach.h"

namespace hashbag {
namespace {

// What one thread does in a slice of idle work: a request waits for the slice to end.
constexpr size_t kSliceOfUpdates = 8192;
constexpr size_t kSliceOfIds = 32768;

}  // namespace

Agenda::Agenda(Store& store, std::optional<ScheduleOptions> schedule)
    : store_(store),
      options_(schedule.value_or(ScheduleOptions{false, false})),
      scheduled_(schedule.has_value()),
      to_prepare_(store.tables().size()) {}

void Agenda::expect(std::shared_ptr<Job> job, bool training) {
  job->set_training(training);
  for (const Output& output : job->lookup()->outputs()) {
    to_prepare_[output.table] = true;
    if (options_.fine_grained_updates)
      store_.drop_plan(output.table);  // it would defer rows that this job reads
  }
  expected_.push_back({std::move(job)});
}

void Agenda::serve(std::span<const Serving> servings, bool training) {
  std::vector<std::shared_ptr<Job>> for_backward;
  for (const Serving& serving : servings) {
    const auto at = std::ranges::find(expected_, serving.job, [](const Expected& e) { return e.job.get(); });
    const Expected served = std::move(*at);
    expected_.erase(at);
    if (!served.spared) settle(false);
    served.job->set_training(training);
    served.job->pool(store_.tables(), scheduled_, serving.out);
    if (serving.for_backward) for_backward.push_back(served.job);
  }
  // Only now, so that no job voids the early sums of one that is served with it.
  for (std::shared_ptr<Job>& job : for_backward) {
    bool awaits = false;
    for (uint32_t o = 0; o < job->lookup()->outputs().size(); ++o) {
      if (!job->output(o).trains) continue;
      awaits = true;
      job->set_awaits_gradient(o, true);
      void_early_sums(job->output(o).table);
      store_.drop_plan(job->output(o).table);
    }
    if (awaits) awaiting_.push_back(std::move(job));
  }
  if (!for_backward.empty() && ++rounds_ == usual_rounds_) to_prepare_.assign(to_prepare_.size(), true);
}

void Agenda::release(const Job& job) {
  std::erase_if(expected_, [&](const Expected& e) { return e.job.get() == &job; });
  std::erase_if(awaiting_, [&](const auto& other) { return other.get() == &job; });
  for (uint32_t o = 0; o < job.lookup()->outputs().size(); ++o) {
    if (!job.awaits_gradient(o)) continue;
    store_.drop_plan(job.output(o).table);
    to_prepare_[job.output(o).table] = true;
  }
}

void Agenda::note_gradient(const Job& job, uint32_t table) {
  const auto o = job.output_of(table);
  if (o && !job.awaits_gradient(*o)) void_early_sums(table);
}

void Agenda::void_early_sums(uint32_t table) {
  to_prepare_[table] = true;
  for (const Expected& next : expected_) {
    if (const auto o = next.job->output_of(table)) next.job->void_early_sums(*o);
  }
}

Schedule Agenda::schedule_of(uint32_t table) const {
  std::vector<const Output*> current;
  std::vector<const Output*> next;
  for (const auto& job : awaiting_) {
    if (const auto o = job->output_of(table); o && job->awaits_gradient(*o))
      current.push_back(&job->output(*o));
  }
  for (const Expected& expected : expected_) {
    if (const auto o = expected.job->output_of(table); o && store_.table(table).can_wait())
      next.push_back(&expected.job->output(*o));
  }
  return {options_, current, next};
}

void Agenda::plan(std::span<const uint32_t> tables) {
  if (!options_.fine_grained_updates) return;  // the store's own plans will do
  std::vector<uint32_t> missing;
  std::vector<Schedule> schedules;
  std::vector<const TableGradient*> gradients;
  for (const uint32_t t : tables) {
    if (store_.has_plan(t) || store_.table(t).device() != nullptr) continue;
    missing.push_back(t);
    schedules.push_back(schedule_of(t));
    gradients.push_back(&store_.gradient(t));
  }
  make_and_offer(missing, schedules, gradients);
}

void Agenda::make_and_offer(std::span<const uint32_t> tables, std::span<Schedule> schedules,
                            std::span<const TableGradient* const> gradients) {
  std::vector<PlanRequest> requests(tables.size());
  size_t ids = 0;
  for (const TableGradient* gradient : gradients) ids += gradient->ids;
  parallel_for(tables.size(), ids / 4, [&](size_t i, int) {
    if (gradients[i]->ids == 0) return;
    requests[i] = schedules[i].plan_request(tables[i], *gradients[i], store_.table(tables[i]).erasures());
  });
  std::erase_if(requests, [](const PlanRequest& request) { return request.gradient == nullptr; });
  for (SharedPlan& plan : make_plans(requests)) store_.offer(std::move(plan));
}

Step Agenda::begin_step(Optimizer& optimizer, std::span<const Hyperparameters> settings) {
  for (const uint32_t t : optimizer.tables()) {
    if (std::ranges::any_of(deferred_, [=](const Updates& updates) { return updates.touches(t); }))
      settle(false);
  }
  plan(optimizer.tables());
  deferred_.reserve(deferred_.size() + 1);
  return {optimizer, settings};
}

void Agenda::finish_step(Step step, std::span<const uint32_t> tables) {
  if (rounds_ > 0) usual_rounds_ = std::exchange(rounds_, 0);
  for (Expected& next : expected_) next.spared |= deferred_.empty();
  if (Updates rest = step.apply_urgent(); !rest.empty()) deferred_.push_back(std::move(rest));
  std::erase_if(awaiting_, [&](const std::shared_ptr<Job>& job) {
    for (const uint32_t t : tables) {
      if (const auto o = job->output_of(t)) job->set_awaits_gradient(*o, false);
    }
    for (uint32_t o = 0; o < job->lookup()->outputs().size(); ++o) {
      if (job->awaits_gradient(o)) return false;
    }
    return true;
  });
}

bool Agenda::catch_up() {
  if (deferred_.empty()) return false;
  deferred_.back().run(kSliceOfUpdates * static_cast<size_t>(num_threads()));
  if (deferred_.back().empty()) deferred_.pop_back();
  return true;
}

bool Agenda::work() {
  if (catch_up()) return true;
  const bool reads = !scheduled_ || options_.dependency_free_prefetch;
  const bool plans = (!scheduled_ || options_.fine_grained_updates) && rounds_ == usual_rounds_;
  std::vector<uint32_t> tables;
  std::vector<Schedule> schedules;
  const auto threads = static_cast<size_t>(num_threads());
  size_t ids = 0;
  for (uint32_t t = 0; t < to_prepare_.size() && (tables.size() < threads || ids < kSliceOfIds * threads);
       ++t) {
    if (!to_prepare_[t]) continue;
    to_prepare_[t] = false;
    tables.push_back(t);
    ids += schedules.emplace_back(schedule_of(t)).ids();
  }
  if (tables.empty() || !(reads || plans)) return false;

  if (options_.dependency_free_prefetch) {
    for (const Expected& next : expected_) next.job->make_room_for_sums();
  }
  if (reads) parallel_for(tables.size(), ids, [&](size_t i, int) { read_ahead(tables[i], schedules[i]); });
  if (reads) fill_cache(tables);
  if (plans) plan_ahead(tables, schedules);
  return true;
}

void Agenda::read_ahead(uint32_t table, Schedule& schedule) {
  if (!store_.table(table).can_wait()) return;
  for (const Expected& next : expected_) {
    const auto o = next.job->output_of(table);
    if (!o || next.job->has_early_sums(*o)) continue;
    next.job->lookup()->find(store_.table(table), *o);
    if (options_.dependency_free_prefetch) next.job->pool_early(store_.table(table), *o, schedule);
  }
}

void Agenda::fill_cache(std::span<const uint32_t> tables) {
  std::vector<Output> outputs;
  for (const uint32_t t : tables) {
    // The thread that has idle time need not have the device's stream.
    if (store_.table(t).values().cache() == nullptr || store_.table(t).device() != nullptr) continue;
    for (const Expected& next : expected_) {
      const auto o = next.job->output_of(t);
      if (!o || next.job->output(*o).found) continue;
      next.job->lookup()->find(store_.table(t), *o);
      outputs.push_back(next.job->output(*o));
    }
  }
  const Reach ahead(store_.tables(), outputs, Cache::Purpose::kAhead);
}

void Agenda::plan_ahead(std::span<const uint32_t> tables, std::span<Schedule> schedules) {
  std::vector<TableGradient> expected(tables.size());
  std::vector<const TableGradient*> gradients;
  gradients.reserve(tables.size());
  for (size_t i = 0; i < tables.size(); ++i) {
    gradients.push_back(&expected[i]);
    if (store_.holds_plan(tables[i]) || store_.table(tables[i]).device() != nullptr) continue;
    for (const auto& job : awaiting_) {
      const auto o = job->output_of(tables[i]);
      if (o && job->awaits_gradient(*o)) expected[i].add(job->expected_gradient(*o));
    }
  }
  make_and_offer(tables, schedules, gradients);
}

void Agenda::settle(bool for_writing) {
  for (Updates& updates : deferred_) updates.run();
  deferred_.clear();
  for (uint32_t t = 0; for_writing && t < to_prepare_.size(); ++t) {
    void_early_sums(t);
    store_.drop_plan(t);
  }
}

}  // namespace hashbag
