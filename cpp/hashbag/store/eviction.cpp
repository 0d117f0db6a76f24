#include "hashbag/store/eviction.h"

#include <array>
#include <bit>
#include <functional>

#include "hashbag/core/hash.h"

namespace hashbag {
namespace {

constexpr size_t kAhead = 24;

}  // namespace

void Eviction::grow(size_t rows) {
  by_recency_.reserve(rows);
  by_frequency_.reserve(rows);
  uses_.grow(rows);
}

void Eviction::enqueue(Row row) noexcept {
  by_recency_.offer(uses_[row], row);
  by_frequency_.offer(uses_[row], row);
}

void Eviction::add(const RowRange& range, uint64_t step) noexcept {
  Use* const uses = uses_.data();
  Use spare{};
  for (size_t r = 0; r < range.count; ++r) {
    __builtin_prefetch(uses + range.rows[std::min<size_t>(r + kAhead, range.count - 1)]);
    Use& use = range.rows[r] == kNoRow ? spare : uses[range.rows[r]];
    use.mark = Use::mark_of(step, use.count() + range.starts[r + 1] - range.starts[r]);
  }
}

size_t Eviction::take_oldest(uint64_t step, std::span<Id> ids) noexcept {
  return by_recency_.take(uses_, Use::mark_of(step, 0), ids);
}

size_t Eviction::take_rarest(std::span<Id> ids) noexcept {
  return by_frequency_.take(uses_, UINT64_MAX, ids);
}

// The vectors never grow anywhere else, so that eviction cannot fail.
void Eviction::Queue::reserve(size_t rows) {
  const size_t share = std::bit_floor(std::max<size_t>(rows / 12, 64));
  sorted_.reserve(2 * share);
  late_.reserve(share);
}

void Eviction::Queue::offer(const Use& use, Row row) noexcept {
  const Entry entry{use.mark & bits_, use.id, row};
  if (entry > bound_) return;
  if (late_.size() == late_.capacity()) {
    sorted_.clear();
    late_.clear();
    bound_ = {};
    return;
  }
  late_.push_back(entry);
  std::push_heap(late_.begin(), late_.end(), std::greater<>());
}

size_t Eviction::Queue::take(const Array<Use>& uses, uint64_t below, std::span<Id> ids) noexcept {
  size_t taken = 0;
  while (taken < ids.size()) {
    if (sorted_.empty() && late_.empty()) {
      if (bound_.key >= below) break;
      refill(uses);
      continue;
    }
    const bool is_late = sorted_.empty() || (!late_.empty() && sorted_.back() > late_.front());
    const Entry first = is_late ? late_.front() : sorted_.back();
    if (first.key >= below) break;
    if (is_late) std::pop_heap(late_.begin(), late_.end(), std::greater<>());
    (is_late ? late_ : sorted_).pop_back();
    if (sorted_.size() > kAhead) __builtin_prefetch(&uses[sorted_[sorted_.size() - kAhead].row]);

    Use& use = uses[first.row];
    if (use.mark == 0 || use.id != first.id) continue;
    if ((use.mark & bits_) == first.key) {
      ids[taken++] = std::exchange(use, {}).id;
    } else {
      offer(use, first.row);
    }
  }
  return taken;
}

void Eviction::Queue::refill(const Array<Use>& uses) noexcept {
  constexpr Entry kLast{UINT64_MAX, INT64_MAX, kNoRow};
  const auto entry_of = [&](size_t row) {
    return Entry{uses[row].mark & bits_, uses[row].id, static_cast<Row>(row)};
  };
  const auto below = [](const Entry& a, const Entry& b) { return b > a; };

  // A sample gives a bound that fills most of the room. Should it be too high, the scan lowers it.
  std::array<Entry, 512> sample;
  const size_t rank = sample.size() * sorted_.capacity() * 3 / 4 / uses.size();
  bound_ = kLast;
  if (rank < sample.size()) {
    for (size_t i = 0; i < sample.size(); ++i) {
      const Entry entry = entry_of(mix64(i + kGolden) % uses.size());
      sample[i] = entry.key == 0 ? kLast : entry;
    }
    std::nth_element(sample.begin(), sample.begin() + rank, sample.end(), below);
    bound_ = sample[rank];
  }
  for (size_t row = 1; row < uses.size(); ++row) {
    const Entry entry = entry_of(row);
    if (entry > bound_ || entry.key == 0) continue;
    sorted_.push_back(entry);
    if (sorted_.size() < sorted_.capacity()) continue;
    const auto middle = sorted_.begin() + std::ssize(sorted_) / 2;
    std::nth_element(sorted_.begin(), middle, sorted_.end(), below);
    bound_ = *middle;
    sorted_.erase(middle + 1, sorted_.end());
  }
  std::sort(sorted_.begin(), sorted_.end(), std::greater<>());
}

}  // namespace hashbag
