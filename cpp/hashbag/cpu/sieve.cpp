#include "hashbag/cpu/sieve.h"

#include <algorithm>
#include <bit>

#include "hashbag/core/hash.h"

namespace hashbag {
namespace {

int slot_bits(uint32_t count) { return static_cast<int>(std::bit_width(count)) + 1; }

/// One round over `count` positions, given in rising order by `position`. Writes the first position of each
/// one's id to `leaders`, except for the losers, which it lists and counts.
template <typename Position>
uint32_t sift(const Id* ids, uint32_t count, Position position, uint64_t multiplier, uint32_t* slots,
              uint32_t* leaders, uint32_t* losers) {
  const int shift = 64 - slot_bits(count);
  const auto slot = [=](Id id) { return (static_cast<uint64_t>(id) * multiplier) >> shift; };
  // Backwards, so that the first occurrence wins. Only slots written here are read, so none is cleared.
  for (uint32_t k = count; k-- > 0;) slots[slot(ids[position(k)])] = position(k);
  uint32_t lost = 0;
  for (uint32_t k = 0; k < count; ++k) {
    const uint32_t i = position(k);
    const Id id = ids[i];
    const uint32_t winner = slots[slot(id)];
    const bool loses = ids[winner] != id;
    leaders[i] = winner;
    losers[lost] = i;
    lost += loses ? 1 : 0;
  }
  return lost;
}

}  // namespace

std::span<uint32_t> Sieve::run(const Id* ids, uint32_t count) {
  const size_t room = size_t{count} + 1;
  uint32_t* const leaders = leaders_ = memory_.fit(2 * room + (size_t{1} << slot_bits(count)));
  uint32_t* const firsts = leaders + room;
  uint32_t* const slots = firsts + room;

  uint32_t* const losers = firsts;  // free until the rounds are over
  uint64_t multiplier = kGolden;
  uint32_t lost = sift(ids, count, [](uint32_t k) { return k; }, multiplier, slots, leaders, losers);
  while (lost > 0) {
    multiplier = mix64(multiplier) | 1;
    lost = sift(ids, lost, [=](uint32_t k) { return losers[k]; }, multiplier, slots, leaders, losers);
  }

  // Ranks are noted while counting. Advancing a cursor while placing would make each store's address wait
  // for the store before, which is three times as slow.
  uint32_t* const counts = begins_ = slots;  // there are over twice as many slots as ids
  uint32_t* const ranks = ranks_ = slots + count;
  std::fill_n(counts, count, 0);
  uint32_t distinct = 0;
  for (uint32_t i = 0; i < count; ++i) {
    const uint32_t leader = leaders[i];
    ranks[i] = counts[leader]++;
    firsts[distinct] = i;
    distinct += leader == i ? 1 : 0;
  }
  return firsts_ = {firsts, distinct};
}

void Sieve::group(uint32_t* starts) {
  uint32_t before = 0;
  for (const uint32_t first : firsts_) {
    *starts++ = before;
    before += std::exchange(begins_[first], before);
  }
  *starts = before;
}

}  // namespace hashbag
