#include "hashbag/store/table.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "hashbag/cpu/kernels.h"
#include "hashbag/cpu/parallel.h"
#include "hashbag/cpu/sort.h"
#include "hashbag/store/assignment.h"

namespace hashbag {
namespace {

constexpr size_t kGrain = 2048;
constexpr size_t kAhead = 16;

TableConfig completed(TableConfig config) {
  config.validate();
  if (config.features.empty()) config.features = {config.name};
  return config;
}

bool has_turnover(const TableConfig& config) { return config.admit_after > 0 || config.evicts(); }

}  // namespace

Table::Table(TableConfig config, uint64_t seed)
    : config_(completed(std::move(config))),
      initial_{hash_text(config_.name, config_.seed.value_or(seed)), config_.init_min, config_.init_max},
      index_(has_turnover(config_)),
      weights_(static_cast<uint32_t>(config_.dim), config_.format) {
  populate();
}

void Table::populate() {
  if (config_.admit_after > 0) admission_.reset(new Admission);
  if (config_.evicts()) eviction_.reset(new Eviction);
  weights_.grow(config_.own_keys() + 1);
  size_ = config_.own_keys();
  parallel_ranges(size_, kGrain, [&](size_t begin, size_t end) {
    std::array<Id, kGrain> keys{};
    std::array<Row, kGrain> rows{};
    for (size_t place = begin; place < end; ++place) keys[place - begin] = config_.key_at(place);
    std::iota(rows.begin(), rows.end(), static_cast<Row>(begin + 1));
    kernels().initialize(initial_, keys.data(), rows.data(), end - begin, weights_.view());
  });
}

void Table::reset(uint64_t seed, uint64_t steps) {
  ++erasures_;
  touch();
  changes_.reset();
  for (const auto& weak : states_) {
    if (const auto state = weak.lock()) *state = Matrix(state->width());
  }
  if (!config_.hash_size) {
    Matrix empty(dim(), config_.format);
    index_ = Index(has_turnover(config_));
    weights_ = std::move(empty);
    free_ = {};
    size_ = 0;
  }
  initial_.table_key = hash_text(config_.name, seed);
  totals_ = {};
  steps_ = std::min(steps, Use::kMaxStep / 2);
  populate();
}

TableStats Table::stats() const {
  size_t state_bytes = 0;
  for (const auto& weak : states_) {
    if (const auto state = weak.lock()) state_bytes += (weights_.rows() - 1) * state->row_bytes();
  }
  TableStats stats{totals_, size_, (weights_.rows() - 1) * weights_.row_bytes(), state_bytes, 0, 0, 0};
  if (!config_.hash_size) stats.index_bytes = index_.bytes();
  if (eviction_) stats.policy_bytes += eviction_->bytes();
  if (admission_) {
    stats.policy_bytes += admission_->bytes();
    stats.waiting = admission_->size();
  }
  return stats;
}

void Table::ids(Id* out) const {
  if (config_.hash_size) {
    for (size_t place = 0; place < size_; ++place) out[place] = config_.key_at(place);
    return;
  }
  index_.for_each([next = out](Id id, Row /*row*/) mutable { *next++ = id; });
  sort_ids({out, size_});
}

bool Table::find(std::span<const Id> ids, Row* rows) const {
  if (!config_.hash_size) return kernels().find(index_.view(), ids.data(), ids.size(), rows);
  const int64_t hash_size = *config_.hash_size;
  const Shards shards = config_.shards;
  for (size_t i = 0; i < ids.size(); ++i) {
    const Id key = fold(ids[i], hash_size);
    rows[i] = static_cast<Row>(shards.count > 1 ? shards.place_of(key) : static_cast<uint64_t>(key)) + 1;
  }
  return false;
}

bool Table::find_absent(std::span<const Id> ids, Row* rows) const {
  bool absent = false;
  for (size_t begin = 0; begin < ids.size(); begin += kGrain) {
    const auto block = static_cast<uint32_t>(std::min(kGrain, ids.size() - begin));
    Row* const known = rows + begin;
    if (std::count(known, known + block, kNoRow) == 0) continue;
    std::array<uint32_t, kGrain> positions;
    std::array<Id, kGrain> open;
    std::array<Row, kGrain> found;
    size_t count = 0;
    for (uint32_t i = 0; i < block; ++i) {
      positions[count] = i;
      open[count] = ids[begin + i];
      count += known[i] == kNoRow ? 1 : 0;
    }
    absent |= find({open.data(), count}, found.data());
    for (size_t k = 0; k < count; ++k) known[positions[k]] = found[k];
  }
  return absent;
}

void Table::read(std::span<const Id> ids, const Matrix& from, float* out) const {
  const size_t width = from.width();
  parallel_ranges(ids.size(), kGrain, [&](size_t begin, size_t end) {
    std::array<Row, kGrain> rows;
    const size_t count = end - begin;
    find(ids.subspan(begin, count), rows.data());
    float* const to = out + begin * width;
    if (from.format() == Format::kFp32)
      return from.gather({rows.data(), count}, reinterpret_cast<std::byte*>(to));
    kernels().pool({.table = from.view().data,
                    .format = from.format(),
                    .pitch = width,
                    .dim = from.width(),
                    .bags = {},
                    .first_bag = 0,
                    .end_bag = static_cast<uint32_t>(count),
                    .rows = rows.data()},
                   to, width);
  });
}

void Table::write(std::span<const Id> ids, const float* rows) {
  Assignment(*this, ids, weights_, Assignment::Others::kStay).apply(rows);
}

void Table::erase(std::span<const Id> ids) {
  touch();
  if (config_.hash_size) {
    for (const Id id : ids) {
      const Id key = fold(id, *config_.hash_size);
      const auto row = static_cast<Row>(config_.shards.place_of(key) + 1);
      kernels().initialize(initial_, &key, &row, 1, weights_.view());
      clear_state({&row, 1});
      if (changes_) changes_->note_changed({&row, 1});
    }
    return;
  }
  ++erasures_;
  remove(ids);
  for (size_t i = 0; admission_ && i < ids.size(); ++i) admission_->forget(ids[i]);
}

std::shared_ptr<Matrix> Table::new_state(uint32_t width) {
  auto state = std::make_shared<Matrix>(width);
  changes_.reset();  // every row's state is new
  std::erase_if(states_, [](const auto& weak) { return weak.expired(); });
  states_.emplace_back(state);
  return state;
}

bool Table::has_optimizer() const {
  return std::ranges::any_of(states_, [](const auto& weak) { return !weak.expired(); });
}

void Table::note_updated(const RowRange& range) noexcept {
  if (eviction_) eviction_->add(range, steps_);
  if (changes_) changes_->note_changed({range.rows, range.count});
}

Row Table::add(Id id, uint64_t limit) {
  if (size_ >= limit) config_.reject_full();
  if (free_rows() == 0) {
    const size_t rows = weights_.rows() + 1;
    free_.grow(rows);
    if (eviction_) eviction_->grow(rows);
    if (changes_) changes_->grow(rows);
    weights_.grow(rows);
    free_[0] = static_cast<Row>(rows - 1);
  }
  const Row row = free_[free_rows() - 1];
  index_.add(id, row);
  ++size_;
  if (eviction_) eviction_->set(row, {Use::mark_of(steps_, 0), id});
  if (changes_) changes_->note_added(row);
  return row;
}

void Table::remove(std::span<const Id> ids) noexcept {
  Row* const freed = free_.data() + free_rows();
  size_t count = 0;
  for (size_t i = 0; i < ids.size(); ++i) {
    index_.prefetch(ids[std::min(i + kAhead, ids.size() - 1)]);
    const Row row = index_.erase(ids[i]);
    if (row == kNoRow) continue;
    freed[count++] = row;
    if (eviction_) eviction_->set(row, {});
    if (changes_) changes_->note_erased(row, ids[i]);
  }
  size_ -= count;
  clear_state({freed, count});
}

void Table::clear_state(std::span<const Row> rows) noexcept {
  for (const auto& weak : states_) {
    const auto state = weak.lock();
    for (size_t i = 0; state && i < rows.size(); ++i) state->clear(rows[i]);
  }
}

}  // namespace hashbag
