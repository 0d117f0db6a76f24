#include "hashbag/store/config.h"

#include <algorithm>
#include <cmath>
#include <string_view>
#include <unordered_set>

#include "hashbag/core/errors.h"
#include "hashbag/core/types.h"

namespace hashbag {

void TableConfig::reject_full() const {
  reject<TableFullError>("table \"", name, "\" is full: new ids would take it past ",
                         row_limit() < kMaxRows ? "max_rows=" : "the limit of ", row_limit(),
                         " rows. Raise max_rows, set evict, erase ids, or use hash_size");
}

uint64_t TableConfig::own_quota() const {
  if (evict == Evict::kNever) return kMaxRows;
  const auto whole = static_cast<uint64_t>(max_rows.value_or(kMaxRows));
  return whole / shards.count + (shards.of_rank(rank) < whole % shards.count ? 1 : 0);
}

uint64_t TableConfig::own_keys() const {
  if (!hash_size || shards.of_rank(rank) >= shards.count) return 0;
  const uint64_t whole_runs = shards.place_of(*hash_size);
  return whole_runs + (key_at(whole_runs) < *hash_size ? 1 : 0);
}

void TableConfig::validate() const {
  if (name.empty()) reject("a table needs a name");
  const auto check = [&](const char* field, std::optional<int64_t> value, uint64_t most) {
    if (value && (*value < 1 || static_cast<uint64_t>(*value) > most)) {
      reject("table \"", name, "\": ", field, " must be from 1 to ", most, ", but is ", *value);
    }
  };
  check("embedding_dim", dim, kMaxDim);
  check("hash_size", hash_size, kMaxRows);
  check("max_rows", max_rows, kMaxRows);
  check("ttl_steps", ttl_steps, INT64_MAX);
  if (admit_after != 0) check("admit_after", admit_after, kMaxAdmitAfter);
  if (evict != Evict::kNever && !max_rows) reject("table \"", name, "\": evict needs max_rows");
  if (hash_size && (admit_after > 0 || evicts())) {
    reject("table \"", name,
           "\": all rows of a hash_size table always exist, so it takes no admit_after, evict or ttl_steps");
  }
  if (hash_size && max_rows && *max_rows < *hash_size) {
    reject("table \"", name, "\": max_rows is ", *max_rows, ", but all ", *hash_size,
           " rows of a hash_size table always exist");
  }
  if (!std::isfinite(init_max - init_min) || init_min > init_max) {
    reject("table \"", name, "\": weight_init_min (", init_min, ") and weight_init_max (", init_max,
           ") must be finite and in that order");
  }
  if (format == Format::kFp16 && std::max(-init_min, init_max) > 65504.0F)
    reject("table \"", name, "\": the initial values of an fp16 table must lie within 65504 of zero");
  std::vector<std::string> sorted = features;
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    reject("table \"", name, "\": feature \"", *twice, "\" is listed twice");
  }
}

void validate(std::span<const TableConfig> configs) {
  std::unordered_set<std::string_view> names;
  for (const TableConfig& config : configs) {
    config.validate();
    if (!names.insert(config.name).second) reject("two tables are named \"", config.name, '"');
  }
}

}  // namespace hashbag
