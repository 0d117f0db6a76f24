#include "hashbag/store/turnover.h"

#include <array>

namespace hashbag {

size_t Turnover::work(const Table& table, const Plan& plan) {
  size_t ids = table.eviction_ ? 1 : 0;
  for (const Plan::Part& part : plan.parts) ids += part.unplaced;
  return ids;
}

template <typename Body>
void Turnover::for_each_repeat(const Body& body) const {
  for (const Contribution& contribution : plan_.contributions) {
    const Output& output = *contribution.output;
    if (output.repeats == nullptr) continue;
    for (uint32_t i = 0; i < output.id_count; ++i) {
      if (output.repeats[i] > 1)
        body(output.ids[i], table_.index_.find(output.ids[i]), output.repeats[i] - 1);
    }
  }
}

void Turnover::prepare() {
  if (table_.eviction_) table_.eviction_->grow(table_.weights().rows());
  const bool current = plan_.found_at == table_.version();
  if (table_.admission_) {
    admit(current);
    insertions_.emplace_back(table_, admitted_, admitted_rows_.data());
  } else {
    for (const Plan::Part& part : plan_.parts) {
      if (part.unplaced > 0) insertions_.emplace_back(table_, std::span(part.ids, part.distinct), part.rows);
    }
  }
  for (Insertion& insertion : insertions_) insertion.run(table_.config().own_limit(), current || tally_);
}

void Turnover::admit(bool current) {
  constexpr size_t kAhead = 16;
  const Admission& admission = *table_.admission_;
  const auto needed = static_cast<uint32_t>(table_.config().admit_after);
  tally_ = std::make_unique<Admission::Tally>(*table_.admission_);
  for_each_repeat([&](Id id, Row row, uint32_t extra) {
    if (row != kNoRow) return;
    tally_->add(id, extra);
    refused_ += extra;
  });
  Scratch<uint32_t> open;
  for (const Plan::Part& part : plan_.parts) {
    if (part.unplaced == 0 || (!current && !table_.find_absent({part.ids, part.distinct}, part.rows)))
      continue;
    open.fit(part.distinct);
    size_t count = 0;
    for (uint32_t g = 0; g < part.distinct; ++g) {
      open[count] = g;
      count += part.rows[g] == kNoRow ? 1 : 0;
    }
    for (size_t k = 0; k < count + kAhead; ++k) {
      if (k < count) admission.prefetch(part.ids[open[k]]);
      if (k < kAhead) continue;
      const uint32_t g = open[k - kAhead];
      const uint32_t occurrences = part.starts[g + 1] - part.starts[g];
      refused_ += occurrences;
      if (const uint32_t seen = tally_->add(part.ids[g], occurrences); seen >= needed) {
        admitted_.push_back(part.ids[g]);
        admitted_counts_.push_back(seen);
      }
    }
  }
  admitted_rows_.resize(admitted_.size(), kNoRow);
}

void Turnover::finish() noexcept {
  if (Eviction* eviction = table_.eviction_.get()) {
    for_each_repeat([&](Id /*id*/, Row row, uint32_t extra) {
      if (row != kNoRow) eviction->add(row, table_.steps_, extra);
    });
    for (size_t i = 0; i < admitted_.size(); ++i)
      eviction->set(admitted_rows_[i], {Use::mark_of(table_.steps_, admitted_counts_[i]), admitted_[i]});
  }
  for (Insertion& insertion : insertions_) {
    table_.totals_.admitted += insertion.added();
    insertion.commit();
  }
  if (table_.eviction_) evict();
  if (!tally_) return;
  table_.totals_.refused += refused_;
  tally_->commit(table_.size());
}

void Turnover::evict() noexcept {
  const TableConfig& config = table_.config();
  Eviction& eviction = *table_.eviction_;
  std::array<Id, 1024> ids;
  const auto remove = [&](size_t count, uint64_t& total) {
    table_.remove({ids.data(), count});
    table_.erasures_ += count;
    table_.version_ += count;
    total += count;
    return count > 0;
  };
  if (const auto ttl = static_cast<uint64_t>(config.ttl_steps.value_or(0)); ttl > 0 && table_.steps_ >= ttl) {
    while (remove(eviction.take_oldest(table_.steps_ - ttl + 1, ids), table_.totals_.expired)) {
    }
  }
  for (const uint64_t quota = config.own_quota(); table_.size() > quota;) {
    const std::span some = std::span(ids).first(std::min(ids.size(), table_.size() - quota));
    remove(
        config.evict == Evict::kLfu ? eviction.take_rarest(some) : eviction.take_oldest(Use::kMaxStep, some),
        table_.totals_.evicted);
  }
}

}  // namespace hashbag
