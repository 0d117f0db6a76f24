#include "hashbag/exchange/placement.h"

#include <algorithm>
#include <numeric>

#include "hashbag/cpu/scratch.h"

namespace hashbag {

void place(std::span<TableConfig> configs, const std::vector<bool>& remote, Ranks ranks,
           Bucketing bucketing) {
  for (size_t t = 0; t < configs.size(); ++t) {
    const bool away = remote.at(t) && ranks.memory > 0;
    configs[t].sharded = true;
    configs[t].rank = ranks.self;
    configs[t].shards = {away ? ranks.trainers : 0, away ? ranks.memory : ranks.trainers,
                         bucketing == Bucketing::kHash};
  }
  if (bucketing != Bucketing::kTable) return;

  // How large a table will grow is not known, so the widest outputs go first, each to the least loaded owner.
  const auto width = [&](size_t t) {
    return configs[t].dim * std::max<int64_t>(std::ssize(configs[t].features), 1);
  };
  std::vector<size_t> order(configs.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), width);
  std::vector<int64_t> loads(ranks.count());
  for (const size_t t : order) {
    Shards& shards = configs[t].shards;
    const auto first = loads.begin() + shards.first_rank;
    const auto lightest = std::min_element(first, first + shards.count);
    *lightest += width(t);
    shards = {static_cast<uint32_t>(lightest - loads.begin()), 1, false};
  }
}

void find_shards(const TableConfig& config, std::span<const Id> keys, uint32_t* shards) {
  const Shards owners = config.shards;
  if (owners.count == 1) {
    std::fill_n(shards, keys.size(), 0);
  } else if (config.hash_size) {
    std::ranges::transform(keys, shards, [=](Id key) { return owners.of_key(key); });
  } else {
    std::ranges::transform(keys, shards, [=](Id id) { return owners.of_id(id); });
  }
}

std::vector<size_t> sort_by_owner(const TableConfig& config, std::span<const Id> ids, uint32_t ranks,
                                  int64_t* positions) {
  Scratch<Id> keys;
  if (const auto hash_size = config.hash_size) {
    std::ranges::transform(ids, keys.fit(ids.size()), [=](Id id) { return fold(id, *hash_size); });
    ids = {keys.data(), ids.size()};
  }
  const Scratch<uint32_t> shards(ids.size());
  find_shards(config, ids, shards.data());
  const uint32_t first = config.shards.first_rank;
  std::vector<size_t> counts(ranks);
  for (size_t i = 0; i < ids.size(); ++i) ++counts[first + shards[i]];
  std::vector<size_t> next(ranks);
  std::exclusive_scan(counts.begin(), counts.end(), next.begin(), size_t{0});
  for (size_t i = 0; i < ids.size(); ++i) positions[next[first + shards[i]]++] = static_cast<int64_t>(i);
  return counts;
}

}  // namespace hashbag
