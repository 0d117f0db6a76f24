#include "hashbag/cpu/sort.h"

#include <algorithm>
#include <array>
#include <bit>
#include <numeric>

#include "hashbag/cpu/pages.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

/// A radix sort from the highest bits in which the ids differ.
/// `spare` is as long as `ids`.
void radix_sort(Id* ids, Id* spare, size_t count, bool on_all_threads) {
  constexpr size_t kFew = 24;
  constexpr int kMostBits = 10;
  if (count <= kFew) {
    std::sort(ids, ids + count);
    return;
  }
  const auto [lowest, highest] = std::ranges::minmax(std::span(ids, count));
  const auto distance = [from = static_cast<uint64_t>(lowest)](Id id) {
    return static_cast<uint64_t>(id) - from;
  };
  const int bits = std::min(kMostBits, static_cast<int>(std::bit_width(count)));
  const int shift = std::max(0, static_cast<int>(std::bit_width(distance(highest))) - bits);
  const size_t digits = (distance(highest) >> shift) + 1;

  std::array<size_t, (1 << kMostBits) + 2> starts;
  std::fill_n(starts.begin(), digits + 2, 0);
  for (size_t i = 0; i < count; ++i) ++starts[(distance(ids[i]) >> shift) + 2];
  std::partial_sum(starts.begin(), starts.begin() + digits + 2, starts.begin());
  for (size_t i = 0; i < count; ++i) spare[starts[(distance(ids[i]) >> shift) + 1]++] = ids[i];
  std::copy_n(spare, count, ids);
  if (shift == 0) return;

  parallel_for(digits, on_all_threads ? count : 0, [&](size_t digit, int) {
    const size_t size = starts[digit + 1] - starts[digit];
    if (size > 1) radix_sort(ids + starts[digit], spare + starts[digit], size, false);
  });
}

}  // namespace

void sort_ids(std::span<Id> ids) {
  const Pages spare(ids.size_bytes());
  radix_sort(ids.data(), spare.as<Id>(), ids.size(), true);
}

}  // namespace hashbag
