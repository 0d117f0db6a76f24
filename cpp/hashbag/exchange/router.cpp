#include "hashbag/exchange/router.h"

#include <algorithm>
#include <numeric>

#include "hashbag/exchange/placement.h"

namespace hashbag {
namespace {

/// A counting sort's first pass. Writes where each key's items will begin, and each item's rank among them.
void count_by_key(const uint32_t* keys, uint32_t items, uint32_t key_count, uint32_t* firsts,
                  uint32_t* ranks) {
  std::fill_n(firsts, key_count + 1, 0);
  for (uint32_t i = 0; i < items; ++i) ranks[i] = firsts[keys[i]]++;
  std::exclusive_scan(firsts, firsts + key_count + 1, firsts, 0U);
}

}  // namespace

void Router::route(const TableConfig& config, Exchange exchange, TableRoute& route) {
  flatten(config, route);
  route.by_rows = exchange == Exchange::kAuto ? rows_are_fewer(config, route) : exchange == Exchange::kRows;
  if (route.by_rows) {
    cut_rows(config, route);
  } else if (config.shards.count == 1) {
    keep_bags_whole(route);
  } else {
    cut_bags(config, route);
  }
}

void Router::flatten(const TableConfig& config, const TableRoute& route) {
  has_shards_ = has_bags_ = false;
  distinct_.reset();
  const bool as_given = route.outputs.size() == 1 && !config.hash_size;
  keys_ = {as_given ? route.outputs.front().ids : folded_.fit(route.id_count), route.id_count};
  size_t at = 0;
  for (const Output& output : route.outputs) {
    const std::span<const Id> ids(output.ids, output.id_count);
    if (const auto hash_size = config.hash_size) {
      std::ranges::transform(ids, folded_.data() + at, [=](Id id) { return fold(id, *hash_size); });
    } else if (!as_given) {
      std::ranges::copy(ids, folded_.data() + at);
    }
    if (route.weights != nullptr) std::copy_n(output.weights, ids.size(), route.weights + at);
    at += ids.size();
  }
}

const uint32_t* Router::shards(const TableConfig& config) {
  if (!std::exchange(has_shards_, true)) find_shards(config, keys_, shards_.fit(keys_.size()));
  return shards_.data();
}

const uint32_t* Router::bags(const TableRoute& route) {
  if (std::exchange(has_bags_, true)) return bags_.data();
  // Short bags are written a whole run at a time and partly overwritten, which takes no branch on their
  // length.
  constexpr uint32_t kRun = 8;
  uint32_t* first = bags_.fit(keys_.size() + kRun);
  uint32_t number = 0;
  for (const Output& output : route.outputs) {
    const Bags of = output.bags;
    const uint32_t count = output.bag_count;
    for (uint32_t bag = 0; bag < count; ++bag, ++number) {
      uint32_t* at = first + of.begin(bag);
      const uint32_t* end = first + of.begin(bag + 1);
      do {
        at = std::fill_n(at, kRun, number);
      } while (at < end);
    }
    first += output.id_count;
  }
  return bags_.data();
}

std::span<uint32_t> Router::distinct() {
  if (!distinct_) distinct_ = sieve_.run(keys_.data(), static_cast<uint32_t>(keys_.size()));
  return *distinct_;
}

// Both exchanges are counted with their gradients, whatever the mode, so that a route made early is the same.
bool Router::rows_are_fewer(const TableConfig& config, const TableRoute& route) {
  const uint32_t count = config.shards.count;
  const uint32_t own = config.shards.of_rank(config.rank);
  if (count == 1 && own == 0) return false;  // nothing travels
  if (std::ranges::all_of(route.outputs,
                          [](const Output& o) { return o.bags.offsets == nullptr && o.bags.length <= 1; }))
    return true;

  size_t remote_ids = route.id_count;
  size_t partial_bags = 0;
  if (count == 1) {
    for (const Output& output : route.outputs) {
      for (uint32_t bag = 0; bag < output.bag_count; ++bag)
        partial_bags += output.bags.length_of(bag) > 0 ? 1 : 0;
    }
  } else {
    const uint32_t* shard = shards(config);
    const uint32_t* bag = bags(route);
    by_shard_.assign(count, UINT32_MAX);
    uint32_t* const last_bag = by_shard_.data();
    for (size_t i = 0; i < keys_.size(); ++i) {
      const size_t remote = shard[i] != own ? 1 : 0;
      remote_ids -= 1 - remote;
      partial_bags += remote & (std::exchange(last_bag[shard[i]], bag[i]) != bag[i] ? 1 : 0);
    }
  }
  const size_t vectors = 2 * sizeof(float) * static_cast<size_t>(config.dim);
  const size_t per_id = sizeof(Id) + (route.weights != nullptr ? sizeof(float) : 0);
  const size_t most_rows =
      (remote_ids * per_id + partial_bags * (sizeof(uint32_t) + vectors)) / (sizeof(Id) + vectors);
  const auto too_many = [&](std::span<const uint32_t> firsts) {
    if (own >= count) return firsts.size() > most_rows;
    const uint32_t* shard = shards(config);
    return static_cast<size_t>(std::ranges::count_if(firsts, [=](uint32_t i) { return shard[i] != own; })) >
           most_rows;
  };
  // With long bags, the start of the batch usually has too many distinct ids already.
  const size_t start = 3 * (most_rows + 1) * keys_.size() / std::max<size_t>(remote_ids, 1);
  if (start < keys_.size() / 2 && too_many(sieve_.run(keys_.data(), static_cast<uint32_t>(start))))
    return false;
  return !too_many(distinct());
}

void Router::cut_rows(const TableConfig& config, TableRoute& route) {
  const std::span<uint32_t> firsts = distinct();
  const auto slots = static_cast<uint32_t>(firsts.size());
  const uint32_t count = config.shards.count;
  const Id* keys = keys_.data();

  // The route's arrays are free until they are filled, in this order.
  uint32_t* const shard = route.bags;
  uint32_t* const rank = route.starts;
  uint32_t* const unsorted = route.merge_slots;
  for (uint32_t g = 0; g < slots; ++g) route.ids[g] = keys[unsorted[g] = firsts[g]];
  find_shards(config, {route.ids, slots}, shard);
  count_by_key(shard, slots, count, route.first_slots, rank);
  std::copy_n(route.first_slots, count + 1, route.first_ids);
  uint32_t* const slot_of = spare_.fit(keys_.size());
  for (uint32_t g = 0; g < slots; ++g) {
    const uint32_t slot = slot_of[unsorted[g]] = route.first_slots[shard[g]] + rank[g];
    route.ids[slot] = keys[firsts[slot] = unsorted[g]];
  }

  sieve_.group(route.starts);
  const auto place = sieve_.placer();
  const uint32_t* leaders = sieve_.leaders();
  const uint32_t* bag = bags(route);
  const TableRoute to = route;
  for (uint32_t i = 0; i < to.id_count; ++i) {
    to.merge_slots[i] = slot_of[leaders[i]];
    to.bags[place(i)] = bag[i];
  }
  for (uint32_t i = 0; to.weights != nullptr && i < to.id_count; ++i)
    to.member_weights[place(i)] = to.weights[i];
}

void Router::cut_bags(const TableConfig& config, TableRoute& route) {
  const uint32_t count = config.shards.count;
  const uint32_t* shard = shards(config);
  const uint32_t* bag = bags(route);
  const Id* keys = keys_.data();
  const TableRoute to = route;

  uint32_t* const rank = to.merge_slots;  // free until the end
  uint32_t* const sorted_bags = spare_.fit(keys_.size());
  count_by_key(shard, to.id_count, count, to.first_ids, rank);
  for (uint32_t i = 0; i < to.id_count; ++i) {
    const uint32_t at = to.first_ids[shard[i]] + rank[i];
    to.ids[at] = keys[i];
    sorted_bags[at] = bag[i];
    if (to.weights != nullptr) to.member_weights[at] = to.weights[i];
  }

  uint32_t slots = 0;
  for (uint32_t s = 0; s < count; ++s) {
    to.first_slots[s] = slots;
    uint32_t last_bag = UINT32_MAX;
    for (uint32_t i = to.first_ids[s], end = to.first_ids[s + 1]; i < end; ++i) {
      to.starts[slots] = i;
      slots += std::exchange(last_bag, sorted_bags[i]) != sorted_bags[i] ? 1 : 0;
    }
  }
  to.first_slots[count] = slots;
  to.starts[slots] = to.id_count;
  for (uint32_t slot = 0; slot < slots; ++slot) to.bags[slot] = sorted_bags[to.starts[slot]];
  list_slots_by_bag(route, slots);
}

void Router::keep_bags_whole(TableRoute& route) {
  std::ranges::copy(keys_, route.ids);
  if (route.weights != nullptr) std::copy_n(route.weights, route.id_count, route.member_weights);
  uint32_t slots = 0;
  uint32_t number = 0;
  uint32_t first = 0;
  for (const Output& output : route.outputs) {
    for (uint32_t bag = 0; bag < output.bag_count; ++bag, ++number) {
      if (output.bags.length_of(bag) == 0) continue;
      route.starts[slots] = first + output.bags.begin(bag);
      route.bags[slots++] = number;
    }
    first += output.id_count;
  }
  route.starts[slots] = route.first_ids[1] = route.id_count;
  route.first_slots[0] = route.first_ids[0] = 0;
  route.first_slots[1] = slots;
  if (const Bags bags = route.outputs.front().bags; route.outputs.size() == 1 && bags.offsets == nullptr)
    route.common_length = bags.length;
  list_slots_by_bag(route, slots);
}

void Router::list_slots_by_bag(const TableRoute& route, uint32_t slots) {
  uint32_t* const rank = spare_.fit(slots);
  count_by_key(route.bags, slots, route.bag_count, route.merge_starts, rank);
  for (uint32_t slot = 0; slot < slots; ++slot)
    route.merge_slots[route.merge_starts[route.bags[slot]] + rank[slot]] = slot;
}

}  // namespace hashbag
