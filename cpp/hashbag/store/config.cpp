#include "hashbag/store/config.h"

#include <algorithm>
#include <cmath>

#include "hashbag/core/errors.h"
#include "hashbag/core/types.h"

namespace hashbag {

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
  if (hash_size && max_rows && *max_rows < *hash_size) {
    reject("table \"", name, "\": max_rows is ", *max_rows, ", but all ", *hash_size,
           " rows of a hash_size table always exist");
  }
  if (!std::isfinite(init_max - init_min) || init_min > init_max) {
    reject("table \"", name, "\": weight_init_min (", init_min, ") and weight_init_max (", init_max,
           ") must be finite and in that order");
  }
  std::vector<std::string> sorted = features;
  std::ranges::sort(sorted);
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end()) {
    reject("table \"", name, "\": feature \"", *twice, "\" is listed twice");
  }
}

}  // namespace hashbag
