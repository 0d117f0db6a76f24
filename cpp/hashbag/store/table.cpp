#include "hashbag/store/table.h"

#include <algorithm>
#include <array>
#include <cstring>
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

}  // namespace

Table::Table(TableConfig config, uint64_t seed)
    : config_(completed(std::move(config))),
      initial_{hash_text(config_.name, config_.seed.value_or(seed)), config_.init_min, config_.init_max},
      weights_(static_cast<uint32_t>(config_.dim)),
      size_(config_.own_keys()) {
  weights_.grow(size_ + 1);
  parallel_ranges(size_, kGrain, [&](size_t begin, size_t end) {
    std::array<Id, kGrain> keys{};
    std::array<Row, kGrain> rows{};
    for (size_t place = begin; place < end; ++place) keys[place - begin] = config_.key_at(place);
    std::iota(rows.begin(), rows.end(), static_cast<Row>(begin + 1));
    kernels().initialize(initial_, keys.data(), rows.data(), end - begin, weights_.data(), dim());
  });
}

TableStats Table::stats() const {
  size_t state_bytes = 0;
  for (const auto& weak : states_) {
    if (const auto state = weak.lock()) state_bytes += (weights_.rows() - 1) * state->width() * sizeof(float);
  }
  return {.rows = size_,
          .weight_bytes = (weights_.rows() - 1) * dim() * sizeof(float),
          .state_bytes = state_bytes,
          .index_bytes = config_.hash_size ? 0 : index_.bytes()};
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
    // State grows only when it is written, so it may lack the newest rows.
    for (size_t i = 0; i < count; ++i) rows[i] = rows[i] < from.rows() ? rows[i] : kNoRow;
    for (size_t i = 0; i < count; ++i) {
      __builtin_prefetch(from[rows[std::min(i + kAhead, count - 1)]]);
      std::copy_n(from[rows[i]], width, out + (begin + i) * width);
    }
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
      kernels().initialize(initial_, &key, &row, 1, weights_.data(), dim());
      clear_state(row);
    }
    return;
  }
  ++erasures_;
  const IndexView& index = index_.view();
  for (size_t i = 0; i < ids.size(); ++i) {
    __builtin_prefetch(index.buckets + index.home(ids[std::min(i + kAhead, ids.size() - 1)]));
    remove(ids[i]);
  }
}

std::shared_ptr<Matrix> Table::new_state(uint32_t width) {
  auto state = std::make_shared<Matrix>(width);
  state->grow(1);
  std::erase_if(states_, [](const auto& weak) { return weak.expired(); });
  states_.emplace_back(state);
  return state;
}

bool Table::has_optimizer() const {
  return std::ranges::any_of(states_, [](const auto& weak) { return !weak.expired(); });
}

Row Table::add(Id id, uint64_t limit) {
  if (size_ >= limit) config_.reject_full();
  if (free_ == kNoRow) {
    weights_.grow(weights_.rows() + 1);
    const auto row = static_cast<Row>(weights_.rows() - 1);
    try {
      index_.add(id, row);
    } catch (...) {
      free_ = row;  // still zeros, which ends the list
      throw;
    }
    ++size_;
    return row;
  }
  const Row row = free_;
  index_.add(id, row);
  std::memcpy(&free_, weights_[row], sizeof(Row));
  ++size_;
  return row;
}

void Table::remove(Id id) noexcept {
  const Row row = index_.erase(id);
  if (row == kNoRow) return;
  clear_state(row);
  std::memcpy(weights_[row], &free_, sizeof(Row));
  free_ = row;
  --size_;
}

void Table::clear_state(Row row) noexcept {
  for (const auto& weak : states_) {
    if (const auto state = weak.lock()) state->clear(row);
  }
}

}  // namespace hashbag
