#include "hashbag/store/admission.h"

#include <algorithm>

namespace hashbag {

Row Admission::entry_of(uint64_t count, bool young) const {
  return static_cast<Row>(std::min(count, kMaxAdmitAfter) << 2 | (young == parity_ ? 3 : 1));
}

void Admission::forget(Id id) noexcept {
  const Row entry = index_.erase(id);
  size_ -= entry != kNoRow ? 1 : 0;
  young_ -= is_young(entry) ? 1 : 0;
}

void Admission::restore(const Count& count) {
  forget(count.id);
  if (count.count < 1) return;
  index_.add(count.id, entry_of(static_cast<uint64_t>(count.count), count.old == 0));
  ++size_;
  young_ += count.old == 0 ? 1 : 0;
}

uint32_t Admission::Tally::add(Id id, uint32_t occurrences) {
  Admission& all = admission_;
  Row* const slot = all.index_.slot(id);
  const Row before = slot != nullptr ? *slot : kNoRow;
  const Row entry = all.entry_of(uint64_t{before >> 2} + occurrences, true);
  before_.emplace_back(id, before);
  if (slot != nullptr) {
    *slot = entry;
  } else {
    all.index_.add(id, entry);
    ++all.size_;
  }
  all.young_ += all.is_young(before) ? 0 : 1;
  return entry >> 2;
}

Admission::Tally::~Tally() {
  if (before_.empty()) return;
  for (auto change = before_.rbegin(); change != before_.rend(); ++change) {
    if (change->second == kNoRow) {
      admission_.forget(change->first);
    } else {
      *admission_.index_.slot(change->first) = change->second;
    }
  }
  admission_.young_ = young_;
}

void Admission::Tally::commit(size_t rows) noexcept {
  before_.clear();
  Admission& all = admission_;
  if (all.young_ < std::max(kLeastGeneration, rows)) return;
  all.index_.erase_where(2, all.parity_ ? 0 : 2);
  all.size_ = std::exchange(all.young_, 0);
  all.parity_ = !all.parity_;
}

}  // namespace hashbag
