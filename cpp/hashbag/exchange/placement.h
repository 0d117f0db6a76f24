// Gives each table its owners, and sorts ids by owner.
#pragma once

#include <span>
#include <vector>

#include "hashbag/store/config.h"

namespace hashbag {

enum class Bucketing : uint8_t { kHash, kModulo, kTable };

/// The trainers are the first ranks, and the memory ranks follow them.
struct Ranks {
  uint32_t trainers = 1;
  uint32_t memory = 0;
  uint32_t self = 0;

  uint32_t count() const { return trainers + memory; }
};

/// Turns `configs` into those of this rank's shards. The memory ranks, if there are any, own the tables that
/// are `remote`, and the trainers own the others.
void place(std::span<TableConfig> configs, const std::vector<bool>& remote, Ranks ranks, Bucketing bucketing);

/// Writes the shard of each key: of an id or, in a hash_size table, of its remainder.
void find_shards(const TableConfig& config, std::span<const Id> keys, uint32_t* shards);

/// Writes the positions of `ids` in order of their owner's rank, and returns how many each of `ranks` owns.
std::vector<size_t> sort_by_owner(const TableConfig& config, std::span<const Id> ids, uint32_t ranks,
                                  int64_t* positions);

}  // namespace hashbag
