// A Resident's life, and its agreement with the host's tables.
#include "hashbag/cuda/resident.h"

#include <algorithm>

#include "hashbag/core/errors.h"
#include "hashbag/cuda/resident_state.h"
#include "hashbag/cuda/status.h"

namespace hashbag::cuda {

void Resident::State::raise_fault() {
  const std::optional<Fault> fault = mailbox->take();
  if (!fault) return;
  if (fault->kind == Fault::kNoRoom) mirrors[fault->subject]->distrust_reserve();
  mailbox->raise(*fault, store.tables());
}

void Resident::State::begin(const Call& call) {
  raise_fault();
  push(call);
  captured |= call.capturing();
}

void Resident::State::push(const Call& call) {
  for (const auto& mirror : mirrors) {
    if (!mirror || !mirror->stale()) continue;
    call.refuse_capture("the first use of a table or an optimizer since it was made or changed");
    if (captured) wait(call);
    mirror->push(call);
  }
}

void Resident::State::wait(const Call& call) const {
  call.wait();
  if (captured) must(cudaDeviceSynchronize());
}

bool Resident::serves(const Table& table) {
  const TableConfig& config = table.config();
  return Gpu::of(table.weights().device()) != nullptr && !config.sharded && config.shards.count == 1 &&
         config.admit_after == 0 && !config.evicts();
}

Resident::Resident(Store& store, const std::vector<uint32_t>& tables) {
  if (tables.empty()) reject("there is no table to keep on a GPU");
  const Device* const device = store.table(tables[0]).weights().device();
  for (const uint32_t t : tables) {
    const Table& table = store.table(t);
    if (!serves(table) || table.weights().device() != device) {
      reject("table \"", table.config().name,
             "\" is not on the others' GPU, or is sharded, or admits or evicts, so it cannot be resident");
    }
  }
  state_ = std::make_unique<State>(store, *Gpu::of(device));
  State& s = *state_;
  const Call call(s.gpu);
  s.views = call.allocate<TableView>(s.mirrors.size(), true);
  s.tallies = call.allocate<Tally>(s.mirrors.size(), true);
  s.mailbox = std::make_unique<Mailbox>(s.mirrors.size());
  for (const uint32_t t : tables) {
    s.mirrors[t] = std::make_unique<Mirror>(
        store.table(t),
        Mirror::Places{s.views.get() + t, s.tallies.get() + t, s.mailbox->added_so_far() + t});
  }
}

Resident::~Resident() {
  try {
    const Call call(state_->gpu);
    state_->wait(call);
    state_->mailbox.reset();
  } catch (const std::exception&) {
    [[maybe_unused]] const Mailbox* const leaked =
        state_->mailbox.release();  // queued work may still write it
  }
}

bool Resident::holds(size_t t) const { return t < state_->mirrors.size() && state_->mirrors[t] != nullptr; }
bool Resident::captured() const { return state_->captured; }
size_t Resident::index_bytes(size_t t) const { return holds(t) ? state_->mirrors[t]->bytes() : 0; }

void Resident::check() {
  state_->wait(Call(state_->gpu));
  state_->raise_fault();
}

void Resident::push() { state_->push(Call(state_->gpu)); }

void Resident::pull() {
  State& s = *state_;
  if (!s.captured && std::ranges::none_of(s.mirrors, [](const auto& m) { return m && m->has_stepped(); }))
    return;
  const Call call(s.gpu);
  if (s.captured) s.wait(call);
  const std::vector<Tally> tallies = call.download(s.tallies.get(), s.mirrors.size());
  for (size_t t = 0; t < tallies.size(); ++t) {
    if (s.mirrors[t]) s.mirrors[t]->pull(call, tallies[t]);
  }
  if (s.captured) s.wait(call);  // or a replay could overtake the clearing of the changed rows
  s.raise_fault();
}

}  // namespace hashbag::cuda
