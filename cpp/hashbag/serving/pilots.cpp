#include "hashbag/serving/pilots.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <optional>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag::serving {
namespace {

/// A part's search stays in the L2 cache, and yet the parts' sizes differ by only about 1%.
constexpr size_t kIdsPerPart = size_t{1} << 16;
constexpr size_t kIdsPerBucket = 3;
constexpr uint32_t kPilots = 256;

/// Places one part's buckets, the largest first. A bucket that fits nowhere evicts those in its way.
class Search {
 public:
  Search(const PerfectHash& hash, size_t part, std::span<Id> ids, uint8_t* pilots)
      : hash_(hash),
        ids_(ids),
        pilots_(pilots + part * hash.buckets),
        starts_(hash.buckets + 2),
        hashes_(ids.size()),
        owners_(hash.slots),
        taken_(hash.slots),
        first_bucket_(part * hash.buckets) {
    for (const Id id : ids) ++starts_[bucket_of(hash.of(id)) + 2];
    std::partial_sum(starts_.begin(), starts_.end(), starts_.begin());
    for (const Id id : ids) hashes_[starts_[bucket_of(hash.of(id)) + 1]++] = hash.of(id);
    recent_.fill(UINT32_MAX);
  }

  /// On success, sorts the ids by slot.
  bool run() {
    std::vector<std::vector<uint32_t>> by_size(1);
    for (uint32_t bucket = 0; bucket < hash_.buckets; ++bucket) {
      const size_t size = members(bucket).size();
      if (size >= by_size.size()) by_size.resize(size + 1);
      by_size[size].push_back(bucket);
    }
    for (size_t size = 1; size < by_size.size(); ++size) {
      waiting_.insert(waiting_.end(), by_size[size].begin(), by_size[size].end());
    }
    while (!waiting_.empty()) {
      const uint32_t bucket = waiting_.back();
      waiting_.pop_back();
      if (!place_in_free_slots(bucket) && !place_by_evicting(bucket)) return false;
    }
    sort_by_slot();
    return true;
  }

 private:
  size_t bucket_of(uint64_t hash) const { return hash_.bucket(hash) - first_bucket_; }
  std::span<const uint64_t> members(uint32_t bucket) const {
    return {hashes_.data() + starts_[bucket], hashes_.data() + starts_[bucket + 1]};
  }

  bool place_in_free_slots(uint32_t bucket) {
    const std::span<const uint64_t> hashes = members(bucket);
    for (uint32_t pilot = 0; pilot < kPilots; ++pilot) {
      uint8_t taken = 0;
      for (const uint64_t hash : hashes) taken |= taken_[hash_.slot_in_part(hash, pilot)];
      if (taken == 0 && spreads(bucket, pilot)) {
        occupy(bucket, pilot);
        return true;
      }
    }
    return false;
  }

  bool place_by_evicting(uint32_t bucket) {
    if (++evictions_ > ids_.size() / 4 + 256) return false;
    std::optional<uint8_t> best;
    uint64_t least = UINT64_MAX;
    // Starting from another pilot each time, and sparing the latest arrivals, keeps evictions from cycling.
    for (uint32_t turn = 0; turn < kPilots; ++turn) {
      const auto pilot = static_cast<uint8_t>(mix64(evictions_) + turn);
      uint64_t cost = 0;
      for (const uint64_t hash : members(bucket)) {
        const uint64_t size = taken_[hash_.slot_in_part(hash, pilot)];
        cost += size * size;
      }
      if (cost < least && spares_recent(bucket, pilot) && spreads(bucket, pilot)) {
        least = cost;
        best = pilot;
      }
    }
    if (!best) return false;
    for (const uint64_t hash : members(bucket)) {
      const uint64_t slot = hash_.slot_in_part(hash, *best);
      if (taken_[slot] == 0) continue;
      const uint32_t evicted = waiting_.emplace_back(owners_[slot]);
      for (const uint64_t other : members(evicted)) taken_[hash_.slot_in_part(other, pilots_[evicted])] = 0;
    }
    occupy(bucket, *best);
    recent_[evictions_ % recent_.size()] = bucket;
    return true;
  }

  bool spares_recent(uint32_t bucket, uint8_t pilot) const {
    return std::ranges::none_of(members(bucket), [&](uint64_t hash) {
      const uint64_t slot = hash_.slot_in_part(hash, pilot);
      return taken_[slot] != 0 && std::ranges::count(recent_, owners_[slot]) > 0;
    });
  }

  /// Whether the bucket's own ids get different slots.
  bool spreads(uint32_t bucket, uint8_t pilot) const {
    const std::span<const uint64_t> hashes = members(bucket);
    for (size_t i = 1; i < hashes.size(); ++i) {
      for (size_t j = 0; j < i; ++j) {
        if (hash_.slot_in_part(hashes[i], pilot) != hash_.slot_in_part(hashes[j], pilot)) continue;
        if (hashes[i] != hashes[j]) return false;
        reject("id ", *std::ranges::find(ids_, hashes[i], [&](Id id) { return hash_.of(id); }),
               " is repeated");
      }
    }
    return true;
  }

  void occupy(uint32_t bucket, uint8_t pilot) {
    pilots_[bucket] = pilot;
    const std::span<const uint64_t> hashes = members(bucket);
    for (const uint64_t hash : hashes) {
      const uint64_t slot = hash_.slot_in_part(hash, pilot);
      taken_[slot] = static_cast<uint8_t>(std::min<size_t>(hashes.size(), UINT8_MAX));
      owners_[slot] = bucket;
    }
  }

  void sort_by_slot() {
    std::vector<Id> by_slot(hash_.slots);
    for (const Id id : ids_) by_slot[hash_.slot_in_part(hash_.of(id), pilots_[bucket_of(hash_.of(id))])] = id;
    for (size_t slot = 0, next = 0; slot < by_slot.size(); ++slot) {
      if (taken_[slot] != 0) ids_[next++] = by_slot[slot];
    }
  }

  const PerfectHash hash_;
  std::span<Id> ids_;
  uint8_t* pilots_;
  std::vector<uint32_t> starts_;  // of each bucket's hashes
  std::vector<uint64_t> hashes_;
  std::vector<uint32_t> owners_;  // by slot
  std::vector<uint8_t> taken_;    // by slot: the size of its owner, or 0
  uint64_t first_bucket_;
  std::vector<uint32_t> waiting_;
  std::array<uint32_t, 8> recent_{};
  uint64_t evictions_ = 0;
};

/// Each attempt has a new seed, and more room than the last.
bool attempt(std::span<const Id> ids, uint64_t number, Pilots& found) {
  PerfectHash& hash = found.hash = {.seed = mix64(kGolden * (number + 1)),
                                    .parts = static_cast<uint32_t>(ids.size() / kIdsPerPart + 1)};
  std::vector<size_t> starts(hash.parts + 2);
  for (const Id id : ids) ++starts[hash.part(hash.of(id)) + 2];
  const size_t fullest = std::ranges::max(starts);
  if (fullest > kIdsPerPart + kIdsPerPart * (number + 1) / 16) return false;
  hash.buckets = static_cast<uint32_t>(fullest / kIdsPerBucket + number + 1);
  hash.slots = static_cast<uint32_t>(fullest + (fullest / 64 + 1) * (number + 1));
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  for (const Id id : ids) found.ids[starts[hash.part(hash.of(id)) + 1]++] = id;

  found.pilots.assign(hash.all_buckets(), 0);
  std::atomic<bool> failed = false;
  parallel_for(hash.parts, ids.size(), [&](size_t part, int) {
    const std::span own(found.ids.data() + starts[part], found.ids.data() + starts[part + 1]);
    if (!failed && !Search(hash, part, own, found.pilots.data()).run()) failed = true;
  });
  return !failed;
}

}  // namespace

Pilots find_pilots(std::span<const Id> ids) {
  constexpr uint64_t kMostAttempts = 256;
  Pilots found{{}, {}, std::vector<Id>(ids.size())};
  for (uint64_t number = 0; number < kMostAttempts; ++number) {
    if (attempt(ids, number, found)) return found;
  }
  reject("its ids have no perfect hash; are many of them repeated?");
}

}  // namespace hashbag::serving
