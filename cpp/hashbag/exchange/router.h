// Cuts one table's share of a batch into slots, each a vector that one owner sends and gets a gradient for.
//
// In the rows exchange a slot is a distinct id. In the pooled exchange it is a partial bag: those ids of one
// bag that have one owner. A table's bags are numbered through all of its features, and its slots by shard.
#pragma once

#include <span>
#include <vector>

#include "hashbag/cpu/sieve.h"
#include "hashbag/store/layout.h"

namespace hashbag {

enum class Exchange : uint8_t { kAuto, kRows, kPooled };

/// Its arrays are in the caller's memory. For N ids in P bags each needs N entries, except as noted.
struct TableRoute {
  uint32_t table = 0;
  std::span<const Output> outputs;
  uint32_t id_count = 0;
  uint32_t bag_count = 0;
  bool by_rows = false;

  /// By shard and one more: where its slots begin, and its ids.
  uint32_t* first_slots = nullptr;
  uint32_t* first_ids = nullptr;
  /// What the owners are sent.
  Id* ids = nullptr;

  /// N + 1. Where each slot's members begin. They are its occurrences (rows), or the ids sent for it
  /// (pooled).
  uint32_t* starts = nullptr;
  /// If not 0, the length of every slot of the pooled exchange.
  uint32_t common_length = 0;
  /// By member; null without weights.
  float* member_weights = nullptr;
  /// The bag of each member (rows), or of each slot (pooled).
  uint32_t* bags = nullptr;

  /// The slots that add up to each bag: one for each id in the batch's order (rows), or from `merge_starts`,
  /// which has P + 1 entries, on (pooled).
  uint32_t* merge_slots = nullptr;
  uint32_t* merge_starts = nullptr;
  /// In the batch's order; null without weights.
  float* weights = nullptr;
};

/// Reusable, and for one thread at a time.
class Router {
 public:
  /// Fills in a route whose outputs, counts and memory are set.
  void route(const TableConfig& config, Exchange exchange, TableRoute& route);

 private:
  void flatten(const TableConfig& config, const TableRoute& route);
  bool rows_are_fewer(const TableConfig& config, const TableRoute& route);
  void cut_rows(const TableConfig& config, TableRoute& route);
  void cut_bags(const TableConfig& config, TableRoute& route);
  void keep_bags_whole(TableRoute& route);
  void list_slots_by_bag(const TableRoute& route, uint32_t slots);

  // By position. The last three are made when first needed.
  std::span<const Id> keys_;
  const uint32_t* shards(const TableConfig& config);
  const uint32_t* bags(const TableRoute& route);
  std::span<uint32_t> distinct();

  Sieve sieve_;
  std::optional<std::span<uint32_t>> distinct_;
  bool has_shards_ = false;
  bool has_bags_ = false;
  Scratch<Id> folded_;
  Scratch<uint32_t> shards_;
  Scratch<uint32_t> bags_;
  Scratch<uint32_t> spare_;
  std::vector<uint32_t> by_shard_;
};

}  // namespace hashbag
