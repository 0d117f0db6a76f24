#include "hashbag/store/insertion.h"

#include <algorithm>
#include <array>

namespace hashbag {
namespace {

constexpr size_t kBlock = 512;

}  // namespace

Insertion::Insertion(Table& table, std::span<const Id> ids, Row* rows)
    : table_(table), ids_(ids), rows_(rows), is_new_(ids.size()) {}

Insertion::Insertion(Insertion&& other) noexcept
    : table_(other.table_),
      ids_(other.ids_),
      rows_(other.rows_),
      is_new_(std::move(other.is_new_)),
      added_(std::exchange(other.added_, 0)) {}

Insertion::~Insertion() {
  for (size_t i = 0; added_ > 0; ++i) {
    if (!is_new_[i]) continue;
    table_.remove(ids_.subspan(i, 1));
    --added_;
  }
}

void Insertion::run(uint64_t limit, bool known_absent) {
  constexpr size_t kAhead = 16;
  std::fill_n(is_new_.data(), ids_.size(), false);
  std::array<size_t, kBlock> open;
  for (size_t begin = 0; begin < ids_.size(); begin += kBlock) {
    size_t count = 0;
    for (size_t i = begin; i < std::min(begin + kBlock, ids_.size()); ++i) {
      open[count] = i;
      count += rows_[i] == kNoRow ? 1 : 0;
    }
    for (size_t k = 0; k < count + kAhead; ++k) {
      if (k < count) table_.index_.prefetch(ids_[open[k]]);
      if (k < kAhead) continue;
      const size_t i = open[k - kAhead];
      if (!known_absent) rows_[i] = table_.index_.find(ids_[i]);
      if (rows_[i] != kNoRow) continue;
      rows_[i] = table_.add(ids_[i], limit);
      is_new_[i] = true;
      ++added_;
    }
  }
}

void Insertion::initialize() const noexcept {
  std::array<Id, kBlock> ids;
  std::array<Row, kBlock> rows;
  for (size_t begin = 0; added_ > 0 && begin < ids_.size(); begin += kBlock) {
    size_t count = 0;
    for (size_t i = begin; i < std::min(begin + kBlock, ids_.size()); ++i) {
      ids[count] = ids_[i];
      rows[count] = rows_[i];
      count += is_new_[i] ? 1 : 0;
    }
    table_.values().initialize(table_.initial(), ids.data(), {rows.data(), count});
  }
}

void Insertion::commit() noexcept {
  for (size_t i = 0; (table_.eviction_ || table_.admission_) && added_ > 0 && i < ids_.size(); ++i) {
    if (is_new_[i] && table_.eviction_) table_.eviction_->enqueue(rows_[i]);
    if (is_new_[i] && table_.admission_) table_.admission_->forget(ids_[i]);
  }
  added_ = 0;
}

}  // namespace hashbag
