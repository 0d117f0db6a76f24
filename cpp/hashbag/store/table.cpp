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
  config.memory.check(config.name);
  if (config.features.empty()) config.features = {config.name};
  return config;
}

bool has_turnover(const TableConfig& config) { return config.admit_after > 0 || config.evicts(); }

}  // namespace

Table::Table(TableConfig config, uint64_t seed)
    : config_(completed(std::move(config))),
      initial_{hash_text(config_.name, config_.seed.value_or(seed)), config_.init_min, config_.init_max},
      index_(has_turnover(config_)),
      values_(static_cast<uint32_t>(config_.dim), config_.format, config_.memory) {
  populate();
}

void Table::populate() {
  if (config_.admit_after > 0) admission_.reset(new Admission);
  if (config_.evicts()) eviction_.reset(new Eviction);
  weights().grow(config_.own_keys() + 1);
  size_ = config_.own_keys();
  make_room();
  const SerialIf serial(device() != nullptr);
  parallel_ranges(size_, kGrain, [&](size_t begin, size_t end) {
    std::array<Id, kGrain> keys{};
    std::array<Row, kGrain> rows{};
    for (size_t place = begin; place < end; ++place) keys[place - begin] = config_.key_at(place);
    std::iota(rows.begin(), rows.end(), static_cast<Row>(begin + 1));
    weights().initialize(initial_, keys.data(), rows.data(), end - begin);
  });
}

void Table::reset(uint64_t seed, uint64_t steps) {
  ++erasures_;
  touch();
  changes_.reset();
  Index empty(has_turnover(config_));
  values_.reset(!config_.hash_size);
  if (!config_.hash_size) {
    index_ = std::move(empty);
    free_ = {};
    size_ = 0;
  }
  initial_.table_key = hash_text(config_.name, seed);
  totals_ = {};
  steps_ = std::min(steps, Use::kMaxStep / 2);
  populate();
}

TableStats Table::stats() const {
  const size_t rows = weights().rows() - 1;
  TableStats stats{totals_, {}, size_, rows * weights().row_bytes(), 0, 0, 0, 0};
  values_.for_each_state([&](const auto& state) { stats.state_bytes += rows * state->row_bytes(); });
  if (!config_.hash_size) stats.index_bytes = index_.bytes();
  stats.index_bytes += values_.index_bytes();
  if (const Cache* cache = values_.cache()) static_cast<CacheStats&>(stats) = cache->stats(values_.tenant());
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
  const SerialIf serial(device() != nullptr);
  parallel_ranges(ids.size(), kGrain, [&](size_t begin, size_t end) {
    std::array<Row, kGrain> rows;
    const size_t count = end - begin;
    find(ids.subspan(begin, count), rows.data());
    from.read({values_.flush({rows.data(), count}).data(), count}, out + begin * width);
  });
}

void Table::write(std::span<const Id> ids, const float* rows) {
  Assignment(*this, ids, weights(), Assignment::Others::kStay).apply(rows);
}

void Table::erase(std::span<const Id> ids) {
  touch();
  if (config_.hash_size) {
    for (const Id id : ids) {
      const Id key = fold(id, *config_.hash_size);
      auto row = static_cast<Row>(config_.shards.place_of(key) + 1);
      values_.discard({&row, 1});
      if (changes_) changes_->note_changed({&row, 1});
      values_.initialize(initial_, &key, {&row, 1});
    }
    return;
  }
  ++erasures_;
  remove(ids);
  for (size_t i = 0; admission_ && i < ids.size(); ++i) admission_->forget(ids[i]);
}

std::shared_ptr<Matrix> Table::new_state(uint32_t width) {
  auto state = values_.new_state(width);
  changes_.reset();  // every row's state is new
  make_room();
  return state;
}

bool Table::has_optimizer() const {
  bool any = false;
  values_.for_each_state([&](const auto& /*state*/) { any = true; });
  return any;
}

void Table::move(const Memory& memory) {
  memory.check(config_.name);
  values_.move(memory);
  config_.memory = memory;
  touch();
  make_room();
}

void Table::make_room() {
  if (weights().device() == nullptr || config_.hash_size) return;
  const uint64_t whole = std::min(config_.reserve, config_.row_limit());
  const size_t rows = (whole + config_.shards.count - 1) / config_.shards.count + 1;
  weights().reserve(rows);
  values_.for_each_state([&](const auto& state) { state->reserve(rows); });
}

void Table::note_updated(const RowRange& range) noexcept {
  if (eviction_) eviction_->add(range, steps_);
  if (changes_) changes_->note_changed({range.rows, range.count});
}

Row Table::add(Id id, uint64_t limit) {
  if (size_ >= limit) config_.reject_full();
  ++index_edits_;
  if (free_rows() == 0) {
    const size_t rows = weights().rows() + 1;
    free_.grow(rows);
    if (eviction_) eviction_->grow(rows);
    if (changes_) changes_->grow(rows);
    weights().grow(rows);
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
  ++index_edits_;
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
  values_.discard({freed, count});
}

}  // namespace hashbag
