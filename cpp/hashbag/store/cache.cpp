// The cache's directory: which rows have slots, and which give them up. cache_rows.cpp moves the rows.
#include "hashbag/store/cache.h"

#include <algorithm>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

constexpr size_t kPiece = 4096;
constexpr size_t kAhead = 24;
constexpr uint32_t kLastRound = UINT32_MAX / 4;

/// Some of a Need, and where in it the rows lack places.
struct Piece {
  Cache::Need need;
  uint16_t* misses;
  size_t miss_count = 0;
  size_t absent = 0;
};

}  // namespace

Cache::Cache(size_t budget, std::shared_ptr<Device> device, std::span<RowValues* const> tenants)
    : budget_(budget),
      arena_(device ? Memory{.kind = Memory::Kind::kDevice, .device = std::move(device)} : Memory{}) {
  while (budget_ / unit_ > UINT32_MAX) unit_ *= 2;
  for (RowValues* values : tenants) tenants_.push_back({values});
  for (uint32_t t = 0; t < tenants.size(); ++t) {
    tenants[t]->cache_ = this;
    tenants[t]->tenant_ = t;
  }
}

Cache::~Cache() {
  for (const Tenant& tenant : tenants_) tenant.values->cache_ = nullptr;
}

CacheStats Cache::stats(uint32_t tenant) const {
  const auto lock = hold();
  const Tenant& own = tenants_[tenant];
  CacheStats stats = own.stats;
  stats.cache_bytes = own.held > 0 ? own.held * cost(sizes_[own.size]) : 0;
  return stats;
}

size_t Cache::index_bytes(uint32_t tenant) const {
  const auto lock = hold();
  return tenants_[tenant].entries.bytes();
}

void Cache::lay_out() {
  const auto units_of = [&](size_t bytes) { return (bytes + unit_ - 1) / unit_; };
  std::vector<Size> sizes;
  zero_units_ = 0;
  for (Tenant& tenant : tenants_) {
    size_t units = units_of(tenant.values->weights().row_bytes());
    zero_units_ = std::max(zero_units_, units);
    tenant.states.clear();
    tenant.values->for_each_state([&](const auto& state) {
      tenant.states.push_back({state, units * unit_});
      units += units_of(state->row_bytes());
    });
    tenant.size = static_cast<size_t>(std::ranges::find(sizes, units, &Size::units) - sizes.begin());
    if (tenant.size == sizes.size()) sizes.push_back({units});
  }
  next_unit_ = zero_units_;
  spent_ = zero_units_ * unit_;
  // Growing on a device would take room twice.
  arena_.reserve(device() != nullptr ? std::max(budget_, spent_) : spent_);
  sizes_ = std::move(sizes);
}

void Cache::empty() {
  const auto lock = hold();
  flush();
  for (Tenant& tenant : tenants_) {
    tenant.entries = {};
    tenant.held = 0;
  }
  sizes_.clear();
  round_ = 0;
}

void Cache::fill(std::span<const Need> needs, Purpose purpose) {
  const auto lost_state = [](const Tenant& tenant) {
    return std::ranges::any_of(tenant.states, [](const Column& column) { return column.state.expired(); });
  };
  if (round_ == kLastRound || std::ranges::any_of(tenants_, lost_state)) empty();
  if (try_fill(needs, purpose)) return;
  // Rows that were there count too, so that the size in the message is enough.
  size_t bytes = zero_units_ * unit_;
  size_t rows = 0;
  for (const Tenant& tenant : tenants_) bytes += tenant.wanted.size() * cost(sizes_[tenant.size]);
  for (const Tenant& tenant : tenants_) rows += tenant.wanted.size();
  for (const Size& size : sizes_) {
    const auto held = static_cast<size_t>(std::ranges::count_if(size.slots, [&](const Slot& slot) {
      return is_taken(slot) && tenants_[slot.tenant].entries[slot.row].mark / 4 == round_;
    }));
    bytes += held * cost(size);
    rows += held;
  }
  if (purpose == Purpose::kAhead) return;
  if (bytes > budget_) {
    reject("cache_bytes is ", budget_, ", but the ", rows, " rows of this ",
           purpose == Purpose::kUpdate ? "step" : "batch", " need ", bytes,
           " bytes with their optimizer state");
  }
  empty();
  if (!try_fill(needs, purpose)) reject<std::logic_error>("the cache has no room for rows that fit it");
}

bool Cache::try_fill(std::span<const Need> needs, Purpose purpose) {
  if (sizes_.empty()) lay_out();
  ++round_;
  for (Tenant& tenant : tenants_) tenant.wanted.clear();
  size_t total = 0;
  for (const Need& need : needs) total += need.rows.size();
  const Scratch<uint16_t> misses(total);
  std::vector<Piece> pieces;
  uint16_t* next_misses = misses.data();
  for (const Need& need : needs) {
    Tenant& tenant = tenants_[need.tenant];
    RowValues& values = *tenant.values;
    tenant.entries.grow(values.weights().rows());
    if (purpose == Purpose::kUpdate && values.weights().memory().kind == Memory::Kind::kFile) {
      values.for_each_state([&](const auto& state) { state->grow(values.weights().rows()); });
      values.homes_.grow(values.weights().rows());
    }
    for (size_t first = 0; first < need.rows.size(); first += kPiece) {
      const std::span rows = need.rows.subspan(first, std::min(kPiece, need.rows.size() - first));
      pieces.push_back(
          {{need.tenant, rows, need.places + first}, std::exchange(next_misses, next_misses + rows.size())});
    }
  }

  // A row that only the step of its own lookup has asked for again is not hot.
  const uint32_t changed = purpose == Purpose::kUpdate ? kChanged : 0;
  const uint32_t mark = 4 * round_ | changed | (purpose == Purpose::kLookup ? kUsedAgain : 0);
  parallel_for(pieces.size(), total / 2, [&](size_t p, int) {
    Piece& piece = pieces[p];
    Entry* const entries = tenants_[piece.need.tenant].entries.data();
    const std::span<const Row> rows = piece.need.rows;
    Homes& homes = tenants_[piece.need.tenant].values->homes_;
    const uint32_t leaves = homes.shuffled() ? changed : 0;
    size_t missed = 0;
    for (size_t i = 0; i < rows.size(); ++i) {
      __builtin_prefetch(entries + rows[std::min(i + kAhead, rows.size() - 1)]);
      Entry& entry = entries[rows[i]];
      const Row place = piece.need.places[i] = entry.place;
      // Threads that meet one row store the same mark.
      const uint32_t before = __atomic_load_n(&entry.mark, __ATOMIC_RELAXED);
      if (const uint32_t after = place != kNoRow ? mark | (before & 3) : 0; after != before)
        __atomic_store_n(&entry.mark, after, __ATOMIC_RELAXED);
      if ((leaves & ~before) != 0 && place != kNoRow) homes.leave(rows[i]);
      piece.misses[missed] = static_cast<uint16_t>(i);
      missed += place == kNoRow ? 1 : 0;
    }
    piece.miss_count = missed;
  });
  for (Piece& piece : pieces) {
    Tenant& tenant = tenants_[piece.need.tenant];
    for (const uint16_t i : std::span(piece.misses, piece.miss_count)) {
      const Row row = piece.need.rows[i];
      if (row == kNoRow) {
        ++piece.absent;
      } else if (std::exchange(tenant.entries[row].mark, 4 * round_ | changed) == 0) {
        tenant.wanted.push_back(row);
      }
    }
  }

  std::vector<size_t> counts(sizes_.size());
  for (const Tenant& tenant : tenants_) counts[tenant.size] += tenant.wanted.size();
  std::vector<std::vector<size_t>> chosen(sizes_.size());
  for (Tenant& tenant : tenants_) tenant.leaving.clear();
  for (size_t s = 0; s < sizes_.size(); ++s) {
    if (!choose(sizes_[s], counts[s], chosen[s])) return false;
  }
  for (Tenant& tenant : tenants_) {
    write_back(tenant);
    if (!tenant.wanted.empty()) transfer(tenant, {}, true);  // takes its memory while failing is harmless
  }

  for (uint32_t t = 0; t < tenants_.size(); ++t) {
    Tenant& tenant = tenants_[t];
    for (const Row row : tenant.wanted) {
      Slot& slot = sizes_[tenant.size].slots[chosen[tenant.size][--counts[tenant.size]]];
      if (is_taken(slot)) forget(slot.tenant, {&slot.row, 1});
      tenant.entries[row].place = slot.place;
      slot = {slot.place, t, row};
    }
    tenant.held += tenant.wanted.size();
    if (purpose == Purpose::kLookup || purpose == Purpose::kAhead)
      tenant.stats.cache_misses += tenant.wanted.size();
    if (!tenant.wanted.empty()) transfer(tenant, tenant.wanted, true);
    for (size_t i = 0; changed != 0 && tenant.values->homes_.shuffled() && i < tenant.wanted.size(); ++i)
      tenant.values->homes_.leave(tenant.wanted[i]);
  }
  for (const Piece& piece : pieces) {
    Tenant& tenant = tenants_[piece.need.tenant];
    for (const uint16_t i : std::span(piece.misses, piece.miss_count))
      piece.need.places[i] = tenant.entries[piece.need.rows[i]].place;
    if (purpose == Purpose::kLookup) tenant.stats.cache_reads += piece.need.rows.size() - piece.absent;
  }
  return true;
}

bool Cache::choose(Size& size, size_t count, std::vector<size_t>& chosen) {
  const size_t old = size.slots.size();
  const auto add_slots = [&](size_t limit) {
    while (chosen.size() < count && add_slot(size, limit)) chosen.push_back(size.slots.size() - 1);
  };
  // With several sizes, a share is kept for one that a batch outgrows.
  add_slots(sizes_.size() > 1 ? budget_ - budget_ / 16 : budget_);

  // In its first turn the hand spares what was used again, and in its second only what this round holds.
  std::vector<size_t> spared;
  for (size_t step = 0; step < old && chosen.size() < count; ++step) {
    size.hand = size.hand + 1 < old ? size.hand + 1 : 0;
    const Slot& later = size.slots[std::min(size.hand + kAhead, old - 1)];
    __builtin_prefetch(tenants_[later.tenant].entries.data() + later.row);
    const Slot& slot = size.slots[size.hand];
    uint32_t& mark = tenants_[slot.tenant].entries[slot.row].mark;
    if (is_taken(slot) && mark / 4 == round_) continue;
    const bool spare = is_taken(slot) && (mark & kUsedAgain) != 0;
    if (spare) mark &= ~kUsedAgain;
    if (!spare || spared.size() < count) (spare ? spared : chosen).push_back(size.hand);
  }
  for (size_t i = 0; i < spared.size() && chosen.size() < count; ++i) chosen.push_back(spared[i]);
  add_slots(budget_);
  for (const size_t s : chosen) {
    if (const Slot& slot = size.slots[s]; is_taken(slot)) tenants_[slot.tenant].leaving.push_back(slot.row);
  }
  return chosen.size() == count;
}

bool Cache::add_slot(Size& size, size_t limit) {
  if (spent_ + cost(size) > limit) return false;
  arena_.reserve((next_unit_ + size.units) * unit_);
  const auto tenant =
      std::ranges::find_if(tenants_, [](const Tenant& any) { return any.entries.size() > 0; });
  size.slots.push_back(
      {static_cast<Row>(next_unit_), static_cast<uint32_t>(tenant - tenants_.begin()), kNoRow});
  next_unit_ += size.units;
  spent_ += cost(size);
  return true;
}

void Cache::forget(uint32_t tenant, std::span<const Row> rows) noexcept {
  Tenant& own = tenants_[tenant];
  for (const Row row : rows) {
    if (row >= own.entries.size()) continue;
    const Entry entry = std::exchange(own.entries[row], {});
    if (entry.place == kNoRow) continue;
    --own.held;
    if ((entry.mark & kChanged) != 0 && own.values->homes_.shuffled()) own.values->homes_.settle(row);
  }
}

}  // namespace hashbag
