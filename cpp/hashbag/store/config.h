// What a table is asked to be.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hashbag/core/formats.h"
#include "hashbag/core/shards.h"
#include "hashbag/store/memory.h"

namespace hashbag {

enum class Pooling : uint8_t { kSum, kMean };
enum class Evict : uint8_t { kNever, kLru, kLfu };

struct TableConfig {
  std::string name;
  int64_t dim = 0;
  /// The features that read this table. If none are given, there is one with the table's name.
  std::vector<std::string> features{};
  Pooling pooling = Pooling::kSum;
  float init_min = -0.01F;
  float init_max = 0.01F;
  /// Gives the table this many rows for good and no index: an id's row is its remainder.
  std::optional<int64_t> hash_size{};
  std::optional<int64_t> max_rows{};
  /// Overrides the store's.
  std::optional<uint64_t> seed{};
  Format format = Format::kFp32;
  /// An id gets a row once steps have seen it this often. Until then it reads as zeros and learns nothing.
  int64_t admit_after = 0;
  /// Which rows go after a step that has passed `max_rows`.
  Evict evict = Evict::kNever;
  /// A row goes after this many steps without it.
  std::optional<int64_t> ttl_steps{};
  /// Of the weights and the optimizers' state. The index is always on the heap.
  Memory memory{};
  /// Rows to make room for on a device.
  uint64_t reserve = 0;
  /// Whether the store's cache may serve it.
  bool cacheable = true;
  /// The table holds only the ids that `rank` owns.
  bool sharded = false;
  Shards shards{};
  uint32_t rank = 0;

  /// Whether a step may take rows away.
  bool evicts() const { return evict != Evict::kNever || ttl_steps; }
  /// Whether it matters how often an id occurs in a batch.
  bool counts_occurrences() const { return admit_after > 0 || evict == Evict::kLfu; }

  /// Past this the table is full.
  uint64_t row_limit() const {
    return max_rows && evict == Evict::kNever ? static_cast<uint64_t>(*max_rows) : kMaxRows;
  }
  /// What an insertion may reach. Only the count over all ranks can be held against `max_rows`.
  uint64_t own_limit() const { return sharded ? kMaxRows : row_limit(); }
  /// This shard's share of `max_rows`, which eviction keeps it to.
  uint64_t own_quota() const;
  /// Throws the TableFullError of a table that cannot take its new ids.
  [[noreturn]] void reject_full() const;

  bool owns(Id id) const {
    if (shards.count == 1) return shards.of_rank(rank) == 0;
    return (hash_size ? shards.of_key(fold(id, *hash_size)) : shards.of_id(id)) == shards.of_rank(rank);
  }

  /// How many of a hash_size table's rows this rank holds, and the key of each.
  uint64_t own_keys() const;
  Id key_at(uint64_t place) const { return shards.key_at(shards.of_rank(rank), place); }

  /// Throws std::invalid_argument, naming the table and the field.
  void validate() const;
};

/// Validates each, and that their names differ.
void validate(std::span<const TableConfig> configs);

}  // namespace hashbag
