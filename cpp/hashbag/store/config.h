// What a table is asked to be.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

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

  /// Throws std::invalid_argument, naming the table and the field.
  void validate() const;
};

}  // namespace hashbag
