#include "hashbag/serving/file.h"

#include <fcntl.h>

#include <algorithm>
#include <cstring>

#include "hashbag/core/errors.h"
#include "hashbag/serving/mapping.h"

namespace hashbag {
namespace {

using namespace serving;

template <typename... Parts>
void require(bool sound, const Parts&... fault) {
  if (!sound) reject<ServingFileError>(fault...);
}

Header read_header(const Descriptor& file) {
  const uint64_t size = file.size();
  Header header{.magic = {}};
  file.read(std::as_writable_bytes(std::span(&header, 1)).first(std::min<size_t>(size, sizeof header)), 0);
  require(std::memcmp(header.magic.data(), "PAR1", 4) != 0,
          "it is a Parquet file, not a serving file; hashbag.load_vectors reads those");
  require(header.magic == kMagic, size == 0 ? "it is empty" : "it is not a hashbag serving file");
  require(size >= sizeof header, "it is cut short");
  require(header.checksum == checksum(header), "its header is damaged");
  require(header.version == kVersion, "it has version ", header.version, ", but this hashbag reads version ",
          kVersion);
  require(size == header.file_bytes, size < header.file_bytes ? "it is cut short" : "it is too long",
          ": it has ", size, " bytes, but its header says ", header.file_bytes);
  const uint64_t most = uint64_t{header.names} * (sizeof(TableEntry) + kMaxNameBytes + 1) + kAlignment;
  require(header.names <= kMaxNames && uint64_t{header.collections} + header.tables <= header.names &&
              size % kAlignment == 0 && header.directory % kAlignment == 0 && header.directory <= size &&
              size - header.directory <= most,
          "its header describes an impossible directory");
  return header;
}

/// Reads the directory from a copy, which nothing can change once it has been checked.
class Directory {
 public:
  Directory(const Descriptor& file, const Header& header) : bytes_(header.file_bytes - header.directory) {
    file.read(bytes_, header.directory);
    require(checksum(bytes_, header.directory) == header.directory_checksum, "its directory is damaged");
    tables = take<TableEntry>(header.tables);
    const std::vector<CollectionEntry> entries = take<CollectionEntry>(header.collections);
    names_left_ = header.names;
    size_t t = 0;
    uint64_t offset = sizeof(Header);
    for (const CollectionEntry& entry : entries) {
      require(entry.tables <= tables.size() - t, "its directory lacks a table");
      collections.push_back(
          {take_names(entry.modules), {}, entry.pooled != 0, entry.weighted != 0, entry.need_indices != 0});
      for (const size_t end = t + entry.tables; t < end; ++t) {
        collections.back().tables.push_back(take_table(tables[t]));
        const uint64_t bytes = section_bytes(tables[t].shape());
        require(
            tables[t].offset == offset && offset <= header.directory && bytes <= header.directory - offset,
            "table \"", collections.back().tables.back().name, "\" is not where its directory says");
        offset += bytes;
      }
    }
    require(t == tables.size() && names_left_ == 0 && offset == header.directory,
            "its directory does not account for all of it");
    try {
      validate(collections);
    } catch (const std::invalid_argument& error) {
      reject<ServingFileError>("its directory is unsound: ", error.what());
    }
  }

  std::vector<TableEntry> tables;
  std::vector<CollectionConfig> collections;

 private:
  template <typename Entry>
  std::vector<Entry> take(size_t count) {
    require(count * sizeof(Entry) <= bytes_.size() - at_, "its directory ends early");
    std::vector<Entry> entries(count);
    std::copy_n(bytes_.data() + at_, count * sizeof(Entry), reinterpret_cast<std::byte*>(entries.data()));
    at_ += count * sizeof(Entry);
    return entries;
  }

  std::vector<std::string> take_names(size_t count) {
    require(count <= names_left_, "its directory lacks a name");
    names_left_ -= count;
    std::vector<std::string> names;
    while (names.size() < count) {
      const std::string_view rest(reinterpret_cast<const char*>(bytes_.data()) + at_, bytes_.size() - at_);
      const size_t length = rest.find('\0');
      require(length <= kMaxNameBytes, "its directory has a name with no end");
      names.emplace_back(rest.substr(0, length));
      at_ += length + 1;
    }
    return names;
  }

  TableConfig take_table(const TableEntry& entry) {
    TableConfig config{.name = take_names(1)[0],
                       .dim = entry.dim,
                       .features = take_names(entry.features),
                       .pooling = entry.mean != 0 ? Pooling::kMean : Pooling::kSum};
    const FrozenRows shape = entry.shape();
    const auto within = [](uint64_t count, uint64_t most) { return count >= 1 && count <= most; };
    const bool sound_index = shape.keyed()
                                 ? entry.parts <= kMaxParts && within(entry.buckets, kMaxPartSize) &&
                                       within(entry.slots, kMaxPartSize) && entry.rows <= shape.slots()
                                 : within(entry.rows, kMaxRows);
    require(sound_index && entry.features > 0 && within(entry.dim, kMaxDim) &&
                entry.encoding <= static_cast<uint32_t>(Encoding::kInt4) &&
                entry.stride >= shape.record_bytes() && entry.stride <= aligned(shape.record_bytes()),
            "table \"", config.name, "\" has an impossible shape");
    if (!shape.keyed()) config.hash_size = static_cast<int64_t>(entry.rows);
    return config;
  }

  std::vector<std::byte> bytes_;
  size_t at_ = 0;
  size_t names_left_ = 0;
};

}  // namespace

ServingFile::ServingFile(const std::filesystem::path& path, OpenOptions options) {
  try {
    open(path, options);
  } catch (const ServingFileError& error) {
    reject<ServingFileError>("cannot open ", path.string(), ": ", error.what());
  }
}

void ServingFile::open(const std::filesystem::path& path, OpenOptions options) {
  const Descriptor file(path, O_RDONLY);
  const Header header = read_header(file);
  Directory directory(file, header);
  const auto mapping = std::make_shared<const Mapping>(file, header.directory, options.copy);
  auto entry = directory.tables.cbegin();
  for (CollectionConfig& config : directory.collections) {
    std::vector<FrozenRows> tables;
    for (const TableConfig& table : config.tables) {
      FrozenRows& rows = tables.emplace_back(entry->shape());
      const std::span section = mapping->bytes().subspan(entry->offset, section_bytes(rows));
      require(!options.verify || checksum(section, entry->offset) == entry->checksum, "table \"", table.name,
              "\" is damaged: its checksum does not match");
      rows.pilots = reinterpret_cast<const uint8_t*>(section.data());
      rows.records = section.data() + pilot_bytes(rows);
      ++entry;
    }
    collections_.emplace_back(std::move(config), std::move(tables), mapping);
  }
}

const FrozenCollection& ServingFile::collection(std::string_view module) const {
  std::vector<std::string> known;
  for (const FrozenCollection& collection : collections_) {
    const std::vector<std::string>& names = collection.config().modules;
    if (std::ranges::find(names, module) != names.end()) return collection;
    known.insert(known.end(), names.begin(), names.end());
  }
  reject("the file has no collection \"", module, "\"; it has ", quote_all(known));
}

}  // namespace hashbag
