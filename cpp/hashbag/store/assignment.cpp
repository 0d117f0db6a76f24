#include "hashbag/store/assignment.h"

#include <algorithm>
#include <array>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

constexpr size_t kGrain = Matrix::kMostScattered;

}  // namespace

Assignment::Assignment(Table& table, std::span<const Id> ids, Matrix& to, Others others)
    : table_(table), to_(to), count_(ids.size()), rows_(count_), insertion_(table, ids, rows_.data()) {
  if (others == Others::kGo) check_replacement(table.config(), ids);
  parallel_ranges(count_, kGrain, [&](size_t begin, size_t end) {
    table.find(ids.subspan(begin, end - begin), &rows_[begin]);
  });
  // A replacement may pass max_rows until the others have gone.
  insertion_.run(others == Others::kGo ? kMaxRows : table.config().own_limit());
  to.grow(table.weights().rows());
  homes_ = table.values().release({rows_.data(), count_});
  if (others == Others::kGo && !table.config().hash_size && table.size() > insertion_.added()) list_others();
}

void check_replacement(const TableConfig& config, std::span<const Id> ids) {
  if (ids.size() > config.row_limit()) {
    reject<TableFullError>("table \"", config.name, "\": cannot load ", ids.size(), " rows; max_rows is ",
                           config.row_limit());
  }
  if (!config.hash_size) return;
  uint64_t place = 0;
  const bool as_many = ids.size() == config.own_keys();
  if (!as_many || !std::ranges::all_of(ids, [&](Id id) { return id == config.key_at(place++); })) {
    reject("table \"", config.name, "\": a table of hash_size ", *config.hash_size,
           " loads exactly the ids 0 to ", *config.hash_size - 1, " in order, but was given ", ids.size(),
           as_many ? " others" : " ids");
  }
}

void Assignment::list_others() {
  std::vector<bool> stays(table_.weights().rows());
  for (size_t i = 0; i < count_; ++i) stays[rows_[i]] = true;
  table_.index_.for_each([&](Id id, Row row) {
    if (!stays[row]) others_.push_back(id);
  });
}

void Assignment::apply(const float* values) noexcept {
  const SerialIf serial(table_.device() != nullptr);
  const bool weights = &to_ == &table_.weights();
  if (!weights) insertion_.initialize();
  insertion_.commit();
  table_.touch();
  if (table_.changes_) table_.changes_->note_changed({rows_.data(), count_});
  for (size_t i = 0; weights && table_.eviction_ && i < count_; ++i)
    table_.eviction_->add(rows_[i], table_.steps(), 0);

  // Each run of rows has one writer, who goes through the ids in order, so the last duplicate wins.
  const size_t width = to_.width();
  const auto writers = static_cast<uint64_t>(count_ < kGrain ? 1 : num_threads());
  const int run_bits = count_ * width < (size_t{1} << 22) ? 8 : 15;
  parallel_for(writers, count_, [&](size_t writer, int) {
    std::array<size_t, kGrain> mine;
    for (size_t begin = 0; begin < count_; begin += kGrain) {
      size_t found = 0;
      for (size_t i = begin; i < std::min(begin + kGrain, count_); ++i) {
        const uint32_t hash = (rows_[i] >> run_bits) * 0x9E3779B9U;
        mine[found] = i;
        found += (hash * writers) >> 32 == writer ? 1 : 0;
      }
      to_.scatter(values, {mine.data(), found}, homes_.data());
    }
  });
  if (!others_.empty()) table_.erase(others_);
}

}  // namespace hashbag
