#include "hashbag/store/job.h"

#include <algorithm>

namespace hashbag {
namespace {

/// Sums the ids that `list` has in some bags of an output whose rows have been found. See pool_precisely.
void pool_list(const Table& table, const Output& output, ReadList list, uint32_t first_bag, uint32_t end_bag,
               const double* begun, double* sums, float* out) {
  const uint32_t first = list.offsets[first_bag];
  const uint32_t count = list.offsets[end_bag] - first;
  const auto gather = [&]<typename T>(const T* from) {
    Scratch<T> to(count);
    std::transform(list.positions + first, list.positions + first + count, to.data(),
                   [=](uint32_t i) { return from[i]; });
    return to;
  };
  const uint32_t bags = end_bag - first_bag;
  const Scratch<uint32_t> offsets(bags + 1);
  std::transform(list.offsets + first_bag, list.offsets + end_bag + 1, offsets.data(),
                 [=](uint32_t at) { return at - first; });

  const Scratch<Row> rows = gather(static_cast<const Row*>(output.rows));
  const Scratch<float> weights = output.weights != nullptr ? gather(output.weights) : Scratch<float>();
  Scratch<Id> ids;
  bool absent = std::count(rows.data(), rows.data() + count, kNoRow) > 0;
  if (absent) {
    ids = gather(output.ids);
    absent = table.find_absent({ids.data(), count}, rows.data());  // a step may have inserted them since
  }

  BagRange range = Lookup::range(table, output, 0, bags);
  range.bags = {offsets.data()};
  range.ids = ids.data();
  range.rows = rows.data();
  range.weights = weights.data();
  if (!absent) range.initial = nullptr;
  const auto from_first = [&](auto* vectors, size_t pitch) {
    return vectors ? vectors + first_bag * pitch : nullptr;
  };
  const size_t pitch = whole_lines(output.dim);
  kernels().pool_precisely(range, from_first(begun, pitch), from_first(sums, pitch),
                           from_first(out, output.dim));
}

}  // namespace

Job::Job(std::vector<Output> outputs, std::shared_ptr<const void> owner)
    : lookup_(std::make_shared<Lookup>(std::move(outputs), std::move(owner))),
      states_(lookup_->outputs().size()) {
  for (uint32_t o = 0; o < states_.size(); ++o) states_[o].frozen = !output(o).trains;
}

std::optional<uint32_t> Job::output_of(uint32_t table) const {
  const std::vector<Output>& outputs = lookup_->outputs();
  const auto at = std::ranges::lower_bound(outputs, table, {}, &Output::table);
  if (at == outputs.end() || at->table != table) return std::nullopt;
  return static_cast<uint32_t>(at - outputs.begin());
}

void Job::set_training(bool training) {
  for (uint32_t o = 0; o < states_.size(); ++o) {
    const bool trains = training && !states_[o].frozen;
    if (trains != output(o).trains) void_early_sums(o);
    lookup_->set_trains(o, trains);
  }
}

void Job::make_room_for_sums() {
  if (sums_.data() != nullptr) return;
  const auto list_size = [](const Output& output) { return size_t{output.bag_count} + 1 + output.id_count; };
  const auto sums_size = [](const Output& output) { return output.bag_count * whole_lines(output.dim); };
  size_t lists = 0;
  size_t sums = 0;
  for (const Output& output : lookup_->outputs()) {
    lists += list_size(output);
    sums += sums_size(output);
  }
  uint32_t* next_list = lists_.fit(lists);
  double* next_sums = sums_.fit(sums);
  for (uint32_t o = 0; o < states_.size(); ++o) {
    states_[o].late = {next_list, next_list + output(o).bag_count + 1};
    states_[o].sums = next_sums;
    next_list += list_size(output(o));
    next_sums += sums_size(output(o));
  }
}

void Job::pool_early(const Table& table, uint32_t o, Schedule& schedule) {
  const Output& next = output(o);
  const Scratch<uint32_t> memory(size_t{next.bag_count} + 1 + next.id_count);
  const ReadList early{memory.data(), memory.data() + next.bag_count + 1};
  schedule.split_reads(next, early, states_[o].late);
  pool_list(table, next, early, 0, next.bag_count, nullptr, states_[o].sums, nullptr);
  states_[o].has_sums = true;
}

void Job::pool(std::span<const Table> tables, bool precisely, float* out) {
  for (uint32_t o = 0; o < states_.size(); ++o) lookup_->prepare(tables[output(o).table], o);
  lookup_->for_each_tile(lookup_->work(), [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    const Table& table = tables[output(o).table];
    float* to = out + output(o).offset;
    if (!table.values().direct()) return;
    if (states_[o].has_sums) {
      pool_list(table, output(o), states_[o].late, first_bag, end_bag, states_[o].sums, nullptr, to);
    } else if (precisely) {
      kernels().pool_precisely(lookup_->find_range(table, o, first_bag, end_bag), nullptr, nullptr, to);
    } else {
      kernels().pool(lookup_->find_range(table, o, first_bag, end_bag), to, output(o).stride);
    }
  });
  lookup_->pool_indirect(tables, out);
  for (State& state : states_) state.has_sums = false;
  lists_ = {};
  sums_ = {};
}

Contribution Job::expected_gradient(uint32_t o) {
  if (!gradient_) gradient_ = std::make_shared<PackedGradient>(lookup_);
  states_[o].gradient_expected = true;
  return PackedGradient::contribution(gradient_, o);
}

std::optional<Contribution> Job::meet_expectation(uint32_t o, const float* values) {
  if (!states_[o].gradient_expected || std::exchange(states_[o].gradient_met, true)) return std::nullopt;
  std::copy_n(values, size_t{output(o).bag_count} * output(o).dim, gradient_->values(o));
  return PackedGradient::contribution(gradient_, o);
}

}  // namespace hashbag
