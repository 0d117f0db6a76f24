// The serving file's bytes: a header, a section for each table, and a directory. docs/serving.md specifies
// them.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "hashbag/core/frozen.h"
#include "hashbag/store/config.h"

namespace hashbag {

/// A file is no serving file, is damaged, or has a later version.
class ServingFileError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// One collection of a model. Of a table's config, a file keeps the name, dim, features, pooling and
/// hash_size.
struct CollectionConfig {
  /// Its names in the model: one, unless the model holds it in several places.
  std::vector<std::string> modules{""};
  std::vector<TableConfig> tables{};
  /// An EmbeddingBagCollection, as opposed to an EmbeddingCollection.
  bool pooled = true;
  bool weighted = false;
  bool need_indices = false;
};

namespace serving {

static_assert(std::endian::native == std::endian::little);

inline constexpr std::array<char, 8> kMagic = {'\x89', 'H', 'B', 'A', 'G', '\r', '\n', '\x1A'};
inline constexpr uint32_t kVersion = 1;
inline constexpr size_t kAlignment = 64;

// These bound what a reader allocates, and keep its arithmetic from overflowing.
inline constexpr size_t kMaxNames = 1 << 16;
inline constexpr size_t kMaxNameBytes = 1024;
inline constexpr uint32_t kMaxParts = 1 << 20;
inline constexpr uint32_t kMaxPartSize = 1 << 24;

struct Header {
  std::array<char, 8> magic = kMagic;
  uint32_t version = kVersion;
  uint32_t collections = 0;
  uint32_t tables = 0;
  uint32_t names = 0;
  uint64_t directory = 0;  ///< Its offset. It ends with the file.
  uint64_t file_bytes = 0;
  uint64_t directory_checksum = 0;
  uint64_t reserved = 0;
  uint64_t checksum = 0;  ///< Of the fields above.
};

struct TableEntry {
  uint64_t offset;
  uint64_t checksum;
  uint64_t rows;
  uint64_t seed;
  uint32_t parts;
  uint32_t buckets;
  uint32_t slots;
  uint32_t stride;
  uint32_t dim;
  uint32_t features;
  uint32_t encoding;
  uint32_t mean;

  /// The table's shape, with no addresses.
  FrozenRows shape() const {
    return {.hash = {seed, parts, buckets, slots},
            .rows = rows,
            .stride = stride,
            .dim = dim,
            .encoding = static_cast<Encoding>(encoding)};
  }
};

struct CollectionEntry {
  uint32_t modules;
  uint32_t tables;
  uint8_t pooled;
  uint8_t weighted;
  uint8_t need_indices;
  std::array<uint8_t, 5> reserved{};
};

static_assert(sizeof(Header) == 64 && sizeof(TableEntry) == 64 && sizeof(CollectionEntry) == 16);

constexpr uint64_t aligned(uint64_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

/// A section has the pilots, and then the records.
inline uint64_t pilot_bytes(const FrozenRows& table) { return aligned(table.hash.all_buckets()); }
inline uint64_t section_bytes(const FrozenRows& table) {
  return pilot_bytes(table) + aligned(table.slots() * table.stride + FrozenRows::kSlack);
}

/// Of whole 8-byte words that lie at `offset` in the file. The checksums of adjacent pieces add up, and a
/// change to any one word always shows.
uint64_t checksum(std::span<const std::byte> bytes, uint64_t offset);

inline uint64_t checksum(const Header& header) {
  return checksum(std::as_bytes(std::span(&header, 1)).first(offsetof(Header, checksum)), 0);
}

/// The names in the directory's order: each collection's own, and then each of its tables' with its features.
std::vector<std::string> names_of(std::span<const CollectionConfig> collections);

/// Throws std::invalid_argument for what a file cannot hold.
void validate(std::span<const CollectionConfig> collections);

}  // namespace serving
}  // namespace hashbag
