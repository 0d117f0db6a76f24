#include "hashbag/store/schedule.h"

namespace hashbag {
namespace {

size_t ids_of(std::span<const Output* const> outputs) {
  size_t ids = 0;
  for (const Output* output : outputs) ids += output->id_count;
  return ids;
}

const IdFilter& filter_of(std::span<const Output* const> outputs, std::optional<IdFilter>& filter) {
  if (filter) return *filter;
  filter.emplace(ids_of(outputs));
  for (const Output* output : outputs) filter->add({output->ids, output->id_count});
  return *filter;
}

}  // namespace

Schedule::Schedule(ScheduleOptions options, std::span<const Output* const> current,
                   std::span<const Output* const> next)
    : options_(options), current_(current.begin(), current.end()), next_(next.begin(), next.end()) {}

size_t Schedule::ids() const { return ids_of(current_) + ids_of(next_); }

void Schedule::split_reads(const Output& next, ReadList early, ReadList late) {
  const auto updated = filter_of(current_, updated_).tester();
  const uint32_t all_late = options_.dependency_free_prefetch ? 0 : 1;
  const Id* const ids = next.ids;
  uint32_t lates = early.offsets[0] = late.offsets[0] = 0;
  uint32_t i = 0;
  for (uint32_t bag = 0; bag < next.bag_count; ++bag) {
    for (const uint32_t end = next.bags.begin(bag + 1); i < end; ++i) {
      early.positions[i - lates] = late.positions[lates] = i;
      lates += all_late | (updated(ids[i]) ? 1 : 0);
    }
    early.offsets[bag + 1] = i - lates;
    late.offsets[bag + 1] = lates;
  }
}

PlanRequest Schedule::plan_request(uint32_t table, const TableGradient& gradient, uint64_t erasures) {
  const bool defers = options_.fine_grained_updates && !next_.empty();
  return {table, &gradient, erasures, defers ? &filter_of(next_, read_) : nullptr};
}

}  // namespace hashbag
