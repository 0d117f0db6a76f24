#include "hashbag/cuda/kept.h"

#include <algorithm>
#include <random>

#include "hashbag/core/errors.h"

namespace hashbag::cuda {
namespace {

size_t occurrences_of(const KeptGradients::Pass& pass) {
  return size_t{pass.found->batch.layers} * pass.found->batch.id_count;
}

/// Random, so that no set of ids can be chosen to collide.
uint64_t salt() {
  static const uint64_t chosen = uint64_t{std::random_device()()} << 32 | std::random_device()();
  return chosen;
}

}  // namespace

void KeptGradients::add(Pass pass) {
  size_t occurrences = occurrences_of(pass);
  for (const Pass& earlier : passes_) occurrences += occurrences_of(earlier);
  if (occurrences > kMaxBatch) {
    reject("one step on a GPU can take at most ", kMaxBatch,
           " ids, but the gradients since the last would cover ", occurrences);
  }
  passes_.reserve(passes_.size() + 1);
  for (Pass& earlier : passes_) {  // clipped before this backward pass: only what came before is scaled
    for (size_t o = 0; o < earlier.parts.size(); ++o)
      earlier.parts[o].scale *= tables_[earlier.found->readings[o].table].scale;
  }
  for (OfTable& table : tables_) table.scale = 1;
  for (size_t o = 0; o < pass.parts.size(); ++o) {
    if (!pass.parts[o].kept) continue;
    const ResidentLookup::Found::Reading& reading = pass.found->readings[o];
    OfTable& table = tables_[reading.table];
    table.present = true;
    table.load.most += reading.load.most;
    table.load.likely += reading.load.likely;
  }
  passes_.push_back(std::move(pass));
}

void KeptGradients::drop(size_t t) {
  if (!tables_.at(t).present) return;
  tables_[t] = {};
  for (Pass& pass : passes_) {
    for (size_t o = 0; o < pass.parts.size(); ++o) pass.parts[o].kept &= pass.found->readings[o].table != t;
  }
  std::erase_if(passes_,
                [](const Pass& pass) { return std::ranges::none_of(pass.parts, &Pass::Part::kept); });
}

void KeptGradients::scale(float scale) {
  for (OfTable& table : tables_) {
    if (table.present) table.scale *= scale;
  }
}

void KeptGradients::pin(Pinned& pinned) const {
  for (const Pass& pass : passes_) {
    pinned.push_back(pass.found);
    if (!pass.borrowed) pinned.push_back(pass.owner);
  }
}

bool KeptGradients::overflowed(const Call& call, const Chosen& chosen) const {
  uint32_t spoiled = 0;
  const Buffer<uint32_t> flag = call.upload(&spoiled, 1);
  for (const Pass& pass : passes_) {
    std::vector<Flow> flows(pass.parts.size());
    for (size_t o = 0; o < flows.size(); ++o) {
      if (takes_part(pass, o, chosen))
        flows[o] = {pass.parts[o].gradient.data, pass.parts[o].gradient.stride};
    }
    pack(call.stream(), pass.found->tasks, call.upload(flows).get(), flag.get());
  }
  call.fetch(&spoiled, flag.get(), sizeof(spoiled));
  return spoiled != 0;
}

PlanView KeptGradients::plan(const Call& call, Uploads& uploads, const Chosen& chosen,
                             const TableView* views) const {
  std::vector<std::pair<const Pass*, std::vector<Source>>> listed;
  size_t count = 0;
  for (const Pass& pass : passes_) {
    std::vector<Source> sources;
    for (size_t o = 0; o < pass.parts.size(); ++o) {
      if (!takes_part(pass, o, chosen)) continue;
      const ResidentLookup::Found::Reading& reading = pass.found->readings[o];
      const Pass::Part& part = pass.parts[o];
      sources.resize(size_t{pass.found->batch.layers} * pass.found->batch.keys);
      sources[reading.place] = {reading.table, reading.mean, part.scale, part.gradient.data,
                                part.gradient.stride};
    }
    if (sources.empty()) continue;
    listed.emplace_back(&pass, std::move(sources));
    count += occurrences_of(pass);
  }

  const size_t zeros = 1 + tables_.size() + 2 * count;
  auto* const counters = uploads.add_unset<uint32_t>(zeros);
  call.clear(counters, zeros * sizeof(uint32_t));
  const PlanView plan{.occurrences = static_cast<uint32_t>(count),
                      .salt = salt(),
                      .tables = views,
                      .cancelled = counters,
                      .added = counters + 1,
                      .claims = counters + 1 + tables_.size(),
                      .subjects = uploads.add_unset<Entry>(count),
                      .shares = uploads.add_unset<Share>(count),
                      .leaders = uploads.add_unset<uint32_t>(count),
                      .numbers = uploads.add_unset<uint32_t>(count),
                      .ranks = uploads.add_unset<uint32_t>(count + 1),
                      .sorted_leaders = uploads.add_unset<uint32_t>(count),
                      .sorted_numbers = uploads.add_unset<uint32_t>(count),
                      .sorted_shares = uploads.add_unset<Share>(count),
                      .entries = uploads.add_unset<Entry>(count),
                      .starts = uploads.add_unset<uint32_t>(count + 1)};
  size_t first = 0;
  for (const auto& [pass, sources] : listed) {
    list_occurrences(call.stream(), plan, static_cast<uint32_t>(first), pass->found->batch,
                     uploads.add(sources));
    first += occurrences_of(*pass);
  }
  elect_leaders(call.stream(), plan);
  with_workspace(call, scan, plan.ranks, plan.occurrences + 1);
  if (count > 0) with_workspace(call, sort_pairs, plan);
  make_entries(call.stream(), plan);
  return plan;
}

}  // namespace hashbag::cuda
