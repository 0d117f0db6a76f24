#include "hashbag/store/insertion.h"

#include <algorithm>
#include <array>

#include "hashbag/cpu/kernels.h"

namespace hashbag {

Insertion::Insertion(Table& table, size_t most)
    : table_(table), limit_(table.max_rows()), ids_(most), rows_(most) {}

Insertion::Insertion(Insertion&& other) noexcept
    : table_(other.table_),
      limit_(other.limit_),
      ids_(std::move(other.ids_)),
      rows_(std::move(other.rows_)),
      size_(std::exchange(other.size_, 0)) {}

Insertion::~Insertion() {
  while (size_ > 0) table_.remove(ids_[--size_]);
}

void Insertion::complete(std::span<const Id> ids, Row* rows) {
  if (table_.config().hash_size) {
    table_.find(ids, rows);
    return;
  }
  constexpr size_t kBlock = 512;
  constexpr size_t kAhead = 16;
  const IndexView& index = table_.index_.view();
  std::array<size_t, kBlock> open{};
  for (size_t begin = 0; begin < ids.size(); begin += kBlock) {
    size_t count = 0;
    for (size_t i = begin; i < std::min(begin + kBlock, ids.size()); ++i) {
      open[count] = i;
      count += rows[i] == kNoRow ? 1 : 0;
    }
    for (size_t k = 0; k < count + kAhead; ++k) {
      if (k < count) __builtin_prefetch(index.buckets + index.home(ids[open[k]]));
      if (k < kAhead) continue;
      const Id id = ids[open[k - kAhead]];
      uint32_t bucket = index.home(id);
      Row row = index.search(id, bucket);
      if (row == kNoRow) {
        row = table_.add(id, limit_);
        ids_[size_] = id;
        rows_[size_++] = row;
      }
      rows[open[k - kAhead]] = row;
    }
  }
}

void Insertion::initialize(size_t begin, size_t end) const noexcept {
  kernels().initialize(table_.initial(), &ids_[begin], &rows_[begin], end - begin, table_.weights().data(),
                       table_.dim());
}

}  // namespace hashbag
