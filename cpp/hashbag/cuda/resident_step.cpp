// What a Resident does with its kept gradients.
#include <algorithm>

#include "hashbag/core/errors.h"
#include "hashbag/cuda/norm.h"
#include "hashbag/cuda/resident_state.h"

namespace hashbag::cuda {
namespace {

Sums sums_of(const PlanView& plan, const Target* targets, uint32_t widest, Uploads& uploads) {
  Sums sums{.count = plan.ranks + plan.occurrences,
            .entries = plan.entries,
            .starts = plan.starts,
            .shares = plan.sorted_shares,
            .targets = targets,
            .most_entries = plan.occurrences,
            .most_shares = plan.occurrences,
            .widest = widest};
  sums.partials = uploads.add_unset<float>(partial_floats(sums));
  return sums;
}

}  // namespace

bool Resident::has_gradient(size_t t) const { return holds(t) && state_->kept[t].present; }
void Resident::drop_gradient(size_t t) { state_->kept.drop(t); }
void Resident::scale_gradients(float scale) { state_->kept.scale(scale); }

bool Resident::overflowed(std::span<const uint32_t> tables) {
  State& s = *state_;
  KeptGradients::Chosen chosen(s.mirrors.size());
  for (const uint32_t t : tables) chosen.at(t) = has_gradient(t);
  if (std::ranges::count(chosen, true) == 0) return false;
  const bool overflowed = s.kept.overflowed(Call(s.gpu), chosen);
  s.raise_fault();
  return overflowed;
}

double Resident::squared_gradient_norm(std::span<const float> scales) {
  State& s = *state_;
  const size_t tables = s.mirrors.size();
  if (scales.size() != tables) reject("there are ", scales.size(), " scales for ", tables, " tables");
  KeptGradients::Chosen chosen(tables);
  std::vector<Target> targets(tables);
  uint32_t widest = 0;
  for (size_t t = 0; t < tables; ++t) {
    if (!has_gradient(t)) continue;
    chosen[t] = true;
    targets[t].table.width = s.store.table(t).dim();
    targets[t].coefficients.gradient_scale = scales[t] * s.kept[t].scale;
    widest = std::max(widest, targets[t].table.width);
  }
  if (widest == 0) return 0;
  const Call call(s.gpu);
  s.push(call);
  Uploads uploads(call);
  const PlanView plan = s.kept.plan(call, uploads, chosen, s.views.get());
  const double norm = fetch_squared_norm(call, sums_of(plan, uploads.add(targets), widest, uploads), true);
  s.raise_fault();
  return norm;
}

std::vector<uint32_t> Resident::State::step(Optimizer& optimizer, std::span<const Hyperparameters> settings) {
  const Call call(gpu, &pinned);
  begin(call);
  const size_t tables = mirrors.size();
  std::vector<uint32_t> stepped;
  KeptGradients::Chosen chosen(tables);
  std::vector<Order> orders(tables);
  uint32_t widest = 0;
  bool must_wait = false;
  for (size_t i = 0; i < settings.size(); ++i) {
    const uint32_t t = optimizer.tables()[i];
    if (t >= tables || !kept[t].present) continue;
    stepped.push_back(t);
    chosen[t] = true;
    orders[t] = {mirrors[t]->view_of(optimizer.state(i)), settings[i], kept[t].scale};
    widest = std::max(widest, store.table(t).dim());
    must_wait |= mirrors[t]->prepare(call, kept[t].load);
  }
  if (stepped.empty()) return stepped;

  Uploads uploads(call);
  const Commit taken{.orders = uploads.add(orders),
                     .tables = static_cast<uint32_t>(tables),
                     .algorithm = optimizer.algorithm(),
                     .counts_steps = call.capturing(),
                     .tallies = tallies.get(),
                     .targets = uploads.add_unset<Target>(tables),
                     .added_so_far = mailbox->added_so_far(),
                     .fault = mailbox->fault()};
  const PlanView plan = kept.plan(call, uploads, chosen, views.get());
  const Sums sums = sums_of(plan, taken.targets, widest, uploads);
  if (must_wait) {
    const std::vector<Tally> so_far = call.download(taken.tallies, tables);
    const std::vector<uint32_t> added = call.download(plan.added, tables);
    for (const uint32_t t : stepped) mirrors[t]->fit(call, so_far[t], added[t], kept[t].load);
  }
  if (call.capturing()) {
    kept.pin(pinned);
    for (const uint32_t t : stepped) {
      const int64_t before = orders[t].settings.step - 1;
      call.send(&orders[t].state->step, &before, sizeof(before));
    }
  }

  commit(call.stream(), plan, taken);
  update(call.stream(), sums, taken.algorithm);
  for (const uint32_t t : stepped) mirrors[t]->note_step(kept[t].load);
  return stepped;
}

void Resident::step(Optimizer& optimizer, std::span<const Hyperparameters> settings) {
  optimizer.validate(settings);
  // Outside any Call, since the release of a gradient's owner may wait for a thread that waits for the GPU.
  for (const uint32_t t : state_->step(optimizer, settings)) drop_gradient(t);
}

int64_t Resident::last_step(Optimizer& optimizer) {
  State& s = *state_;
  const Call call(s.gpu);
  s.push(call);
  s.wait(call);
  int64_t last = 0;
  for (size_t i = 0; i < optimizer.tables().size(); ++i) {
    if (const uint32_t t = optimizer.tables()[i]; holds(t))
      last = std::max(last, call.download(&s.mirrors[t]->view_of(optimizer.state(i))->step, 1)[0]);
  }
  s.raise_fault();
  return last;
}

}  // namespace hashbag::cuda
