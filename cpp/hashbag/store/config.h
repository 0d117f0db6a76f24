// What a table is asked to be.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "hashbag/core/shards.h"

namespace hashbag {

enum class Pooling : uint8_t { kSum, kMean };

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
  /// The table holds only the ids that `rank` owns.
  bool sharded = false;
  Shards shards{};
  uint32_t rank = 0;

  uint64_t row_limit() const { return max_rows ? static_cast<uint64_t>(*max_rows) : kMaxRows; }
  /// What an insertion may reach. Only the count over all ranks can be held against `max_rows`.
  uint64_t own_limit() const { return sharded ? kMaxRows : row_limit(); }
  /// Throws the TableFullError of a table that cannot take its new ids.
  [[noreturn]] void reject_full() const;

  /// How many of a hash_size table's rows this rank holds, and the key of each.
  uint64_t own_keys() const;
  Id key_at(uint64_t place) const { return shards.key_at(shards.of_rank(rank), place); }

  /// Throws std::invalid_argument, naming the table and the field.
  void validate() const;
};

/// Validates each, and that their names differ.
void validate(std::span<const TableConfig> configs);

}  // namespace hashbag
