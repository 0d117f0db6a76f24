#include "hashbag/serving/format.h"

#include <atomic>
#include <cstring>
#include <unordered_set>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag::serving {

uint64_t checksum(std::span<const std::byte> bytes, uint64_t offset) {
  constexpr size_t kGrain = size_t{1} << 18;
  std::atomic<uint64_t> total = 0;
  parallel_ranges(bytes.size() / 8, kGrain, [&](size_t begin, size_t end) {
    uint64_t sum = 0;
    for (size_t w = begin; w < end; ++w) {
      uint64_t word = 0;
      std::memcpy(&word, bytes.data() + 8 * w, 8);
      sum += mix64(word + (offset / 8 + w + 1) * kGolden);
    }
    total += sum;
  });
  return total;
}

std::vector<std::string> names_of(std::span<const CollectionConfig> collections) {
  std::vector<std::string> names;
  for (const CollectionConfig& collection : collections) {
    names.insert(names.end(), collection.modules.begin(), collection.modules.end());
    for (const TableConfig& table : collection.tables) {
      names.push_back(table.name);
      names.insert(names.end(), table.features.begin(), table.features.end());
    }
  }
  return names;
}

void validate(std::span<const CollectionConfig> collections) {
  if (collections.empty()) reject("there are no tables");
  std::unordered_set<std::string_view> modules;
  std::vector<TableConfig> tables;
  for (const CollectionConfig& collection : collections) {
    if (collection.modules.empty() || collection.tables.empty()) {
      reject("a collection needs a module name and a table");
    }
    for (const std::string& module : collection.modules) {
      if (!modules.insert(module).second) reject("two collections are named \"", module, '"');
    }
    tables.insert(tables.end(), collection.tables.begin(), collection.tables.end());
  }
  hashbag::validate(tables);
  const std::vector<std::string> names = names_of(collections);
  if (names.size() > kMaxNames) {
    reject("a serving file takes ", kMaxNames, " modules, tables and features in all, not ", names.size());
  }
  for (const std::string& name : names) {
    if (name.size() > kMaxNameBytes || name.find('\0') != std::string::npos) {
      reject("a name in a serving file has at most ", kMaxNameBytes,
             " bytes and no null character, unlike the one that begins \"", name.substr(0, 40).c_str(), '"');
    }
  }
}

}  // namespace hashbag::serving
