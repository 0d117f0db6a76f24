// Writes a serving file from front to back, taking rows in chunks of any size.
#pragma once

#include "hashbag/serving/descriptor.h"
#include "hashbag/serving/format.h"
#include "hashbag/serving/pilots.h"

namespace hashbag {

/// For each table of each collection in turn, call `begin_table`, and then `write` until it has all its rows.
/// Then call `finish`. A file that was not finished does not open. After an exception, give the writer up.
class ServingWriter {
 public:
  /// Makes a new file, since writing over one would harm its readers: rename it into place afterwards.
  ServingWriter(const std::filesystem::path& path, std::vector<CollectionConfig> collections,
                Encoding encoding);

  /// Takes the table's ids, which a hash_size table need not give. Returns them in the order in which `write`
  /// takes their rows; the span is valid until the next `begin_table`.
  std::span<const Id> begin_table(std::span<const Id> ids);

  /// Takes the next rows. Throws std::invalid_argument for one that the encoding cannot hold.
  void write(std::span<const float> rows);

  /// Completes the file and waits until it is on the disk.
  void finish();

 private:
  const TableConfig& table() const { return tables_[entries_.size() - 1]; }
  void end_table();
  /// Adds the records of the slots before `end`, with the next of `rows` in those that are in use.
  void add_records(uint64_t end, const float* rows, size_t count);
  void add(std::span<const std::byte> bytes);
  /// Adds zeros, and returns where they are until the next addition.
  std::byte* extend(size_t bytes);
  /// Pads to the alignment, and returns the checksum of all that was added since the last call.
  uint64_t seal();
  void sum_up_to(uint64_t end);
  uint64_t size() const { return flushed_ + buffer_.size(); }

  std::vector<CollectionConfig> collections_;
  std::vector<TableConfig> tables_;
  Encoding encoding_;
  serving::Descriptor file_;
  std::vector<serving::TableEntry> entries_;

  // Of the table that is being written.
  serving::Pilots index_;
  FrozenRows shape_;
  size_t next_row_ = 0;
  uint64_t next_slot_ = 0;

  std::vector<std::byte> buffer_;
  uint64_t flushed_ = 0;
  uint64_t summed_ = sizeof(serving::Header);
  uint64_t sum_ = 0;
};

}  // namespace hashbag
