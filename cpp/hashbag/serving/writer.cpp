#include "hashbag/serving/writer.h"

#include <fcntl.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"
#include "hashbag/serving/encode.h"

namespace hashbag {
namespace {

using namespace serving;

/// Linux caches a file in pieces as large as its writes, and maps only whole, aligned ones as huge pages.
constexpr size_t kBlock = size_t{2} << 20;

std::vector<CollectionConfig> completed(std::vector<CollectionConfig> collections) {
  for (CollectionConfig& collection : collections) {
    for (TableConfig& table : collection.tables) {
      if (table.features.empty()) table.features = {table.name};
    }
  }
  validate(collections);
  return collections;
}

[[noreturn]] void reject_row(const std::string& table, Id id, std::span<const float> row, Encoding encoding) {
  const float worst =
      std::ranges::max(row, {}, [](float value) { return std::isnan(value) ? INFINITY : std::abs(value); });
  reject("table \"", table, "\": the row of id ", id, " has the value ", worst, ", which ", name_of(encoding),
         " cannot hold. Erase or rewrite the row, or export as fp32");
}

}  // namespace

ServingWriter::ServingWriter(const std::filesystem::path& path, std::vector<CollectionConfig> collections,
                             Encoding encoding)
    : collections_(completed(std::move(collections))),
      encoding_(encoding),
      file_(path, O_WRONLY | O_CREAT | O_EXCL),
      buffer_(sizeof(Header)) {
  for (const CollectionConfig& collection : collections_) {
    tables_.insert(tables_.end(), collection.tables.begin(), collection.tables.end());
  }
}

std::span<const Id> ServingWriter::begin_table(std::span<const Id> ids) {
  if (entries_.size() == tables_.size()) reject("all ", tables_.size(), " tables have been begun");
  end_table();
  const TableConfig& config = tables_[entries_.size()];
  index_ = {};
  if (config.hash_size) {
    index_.ids.resize(static_cast<size_t>(*config.hash_size));
    std::iota(index_.ids.begin(), index_.ids.end(), Id{0});
  } else {
    try {
      index_ = find_pilots(ids);
    } catch (const std::invalid_argument& error) {
      reject("table \"", config.name, "\": ", error.what());
    }
  }
  const PerfectHash& hash = index_.hash;
  shape_ = {.hash = hash,
            .pilots = index_.pilots.data(),
            .rows = index_.ids.size(),
            .dim = static_cast<uint32_t>(config.dim),
            .encoding = encoding_};
  shape_.stride = static_cast<uint32_t>(stride_of(shape_.record_bytes()));
  next_row_ = next_slot_ = 0;
  entries_.push_back({size(), 0, shape_.rows, hash.seed, hash.parts, hash.buckets, hash.slots, shape_.stride,
                      shape_.dim, static_cast<uint32_t>(config.features.size()),
                      static_cast<uint32_t>(encoding_), config.pooling == Pooling::kMean ? 1U : 0U});
  add(std::as_bytes(std::span(index_.pilots)));
  extend(aligned(size()) - size());
  return index_.ids;
}

void ServingWriter::write(std::span<const float> rows) {
  if (entries_.empty()) reject("no table has been begun");
  const size_t count = rows.size() / shape_.dim;
  if (rows.size() % shape_.dim != 0 || count > shape_.rows - next_row_) {
    reject("table \"", table().name, "\" takes ", shape_.rows - next_row_, " more rows of ", shape_.dim,
           " values, but got ", rows.size(), " values");
  }
  const size_t most = kBlock / shape_.stride;
  for (size_t done = 0; done < count; done += most) {
    const size_t now = std::min(most, count - done);
    add_records(shape_.slot_of(index_.ids[next_row_ + now - 1]) + 1, &rows[done * shape_.dim], now);
  }
}

void ServingWriter::add_records(uint64_t end, const float* rows, size_t count) {
  const size_t stride = shape_.stride;
  std::byte* records = extend((end - next_slot_) * stride);
  // A free slot gets an id that belongs in another, so that no lookup matches it.
  for (uint64_t s = 0; shape_.keyed() && shape_.rows > 0 && s < end - next_slot_; ++s) {
    std::memcpy(records + s * stride, index_.ids.data(), sizeof(Id));
  }
  parallel_ranges(count, std::max<size_t>(1, 32768 / shape_.dim), [&](size_t first, size_t last) {
    for (size_t r = first; r < last; ++r) {
      const Id id = index_.ids[next_row_ + r];
      const std::span row(rows + r * shape_.dim, shape_.dim);
      std::byte* record = records + (shape_.slot_of(id) - next_slot_) * stride;
      if (shape_.keyed()) std::memcpy(record, &id, sizeof id);
      if (!encode(encoding_, row, record + shape_.key_bytes())) reject_row(table().name, id, row, encoding_);
    }
  });
  next_row_ += count;
  next_slot_ = end;
}

void ServingWriter::end_table() {
  if (entries_.empty()) return;
  if (next_row_ < shape_.rows)
    reject("table \"", table().name, "\" lacks ", shape_.rows - next_row_, " rows");
  add_records(shape_.slots(), nullptr, 0);
  extend(FrozenRows::kSlack);
  entries_.back().checksum = seal();
}

void ServingWriter::finish() {
  if (entries_.size() < tables_.size()) reject("table \"", tables_[entries_.size()].name, "\" was not begun");
  end_table();
  const std::vector<std::string> names = names_of(collections_);
  Header header{.collections = static_cast<uint32_t>(collections_.size()),
                .tables = static_cast<uint32_t>(tables_.size()),
                .names = static_cast<uint32_t>(names.size()),
                .directory = size()};
  add(std::as_bytes(std::span(entries_)));
  for (const CollectionConfig& config : collections_) {
    const CollectionEntry entry{static_cast<uint32_t>(config.modules.size()),
                                static_cast<uint32_t>(config.tables.size()), config.pooled, config.weighted,
                                config.need_indices};
    add(std::as_bytes(std::span(&entry, 1)));
  }
  for (const std::string& name : names) add(std::as_bytes(std::span(name.c_str(), name.size() + 1)));
  header.directory_checksum = seal();
  header.file_bytes = size();
  header.checksum = checksum(header);
  file_.write(buffer_, flushed_);
  file_.write(std::as_bytes(std::span(&header, 1)), 0);
  file_.sync();
}

void ServingWriter::add(std::span<const std::byte> bytes) { std::ranges::copy(bytes, extend(bytes.size())); }

std::byte* ServingWriter::extend(size_t bytes) {
  if (const size_t whole = buffer_.size() / kBlock * kBlock; whole > 0) {
    sum_up_to(flushed_ + whole);
    file_.write(std::span(buffer_).first(whole), flushed_);
    buffer_.erase(buffer_.begin(), buffer_.begin() + static_cast<ptrdiff_t>(whole));
    flushed_ += whole;
  }
  buffer_.resize(buffer_.size() + bytes);
  return buffer_.data() + buffer_.size() - bytes;
}

uint64_t ServingWriter::seal() {
  extend(aligned(size()) - size());
  sum_up_to(size());
  return std::exchange(sum_, 0);
}

void ServingWriter::sum_up_to(uint64_t end) {
  if (end <= summed_) return;
  sum_ += checksum(std::span(buffer_).subspan(summed_ - flushed_, end - summed_), summed_);
  summed_ = end;
}

}  // namespace hashbag
