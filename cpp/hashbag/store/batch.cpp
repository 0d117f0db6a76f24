#include "hashbag/store/batch.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"

namespace hashbag {
namespace {

/// Reads bag lengths from offsets. Unsigned, so that no input overflows and a fall shows as a huge length.
template <typename T>
struct Differences {
  const T* offsets;

  auto operator()(size_t bag) const {
    using Unsigned = std::make_unsigned_t<T>;
    return static_cast<Unsigned>(offsets[bag + 1]) - static_cast<Unsigned>(offsets[bag]);
  }
  [[noreturn]] void reject_bag(const std::string& name, size_t bag, size_t sample) const {
    reject("feature \"", name, "\": offsets ", offsets[bag + 1] < offsets[bag] ? "fall" : "leap", " from ",
           offsets[bag], " to ", offsets[bag + 1], " at sample ", sample);
  }
};

template <typename T>
struct Lengths {
  const T* lengths;

  auto operator()(size_t bag) const { return static_cast<std::make_unsigned_t<T>>(lengths[bag]); }
  [[noreturn]] void reject_bag(const std::string& name, size_t bag, size_t sample) const {
    reject("feature \"", name, "\": sample ", sample, " has ", lengths[bag] < 0 ? "negative" : "impossible",
           " length ", lengths[bag]);
  }
};

template <typename T, typename Item>
std::span<const T> copy_to(Scratch<Item>& memory, std::span<const T> from) {
  T* to = reinterpret_cast<T*>(memory.fit(from.size_bytes() / sizeof(Item)));
  std::ranges::copy(from, to);
  return {to, from.size()};
}

template <typename T, typename U>
bool same_bits(std::span<const T> a, std::span<const U> b) {
  return std::is_same_v<T, U> && a.size() == b.size() &&
         (a.empty() || std::memcmp(a.data(), b.data(), a.size_bytes()) == 0);
}

}  // namespace

uint32_t count_samples(const Batch& batch, std::span<const std::string> keys) {
  const size_t given_bags = std::visit([](auto lengths) { return lengths.size(); }, batch.lengths);
  const size_t bags = batch.is_offsets && given_bags > 0 ? given_bags - 1 : given_bags;
  if (batch.ids.size() > kMaxBatch || bags > kMaxBatch) {
    reject("a batch may have at most ", kMaxBatch, " ids and as many bags, but this one has ",
           batch.ids.size(), " ids in ", bags, " bags");
  }
  if (batch.weights && batch.weights->size() != batch.ids.size()) {
    reject("features ", quote_all(keys), ": there are ", batch.weights->size(), " weights for ",
           batch.ids.size(), " ids");
  }
  const size_t samples = keys.empty() ? 0 : bags / keys.size();
  const char* given = batch.is_offsets ? "the offsets describe " : "there are lengths for ";
  if (samples * keys.size() != bags) {
    reject("features ", quote_all(keys), ": ", given, bags, " bags, but each of the ", keys.size(),
           " features needs one for every sample");
  }
  if (batch.samples && *batch.samples != static_cast<int64_t>(samples)) {
    reject("features ", quote_all(keys), ": ", given, bags, " bags, but the stride is ", *batch.samples);
  }
  return static_cast<uint32_t>(samples);
}

BatchCopy::BatchCopy(const Batch& batch) : batch_(batch) {
  batch_.ids = copy_to(ids_, batch.ids);
  std::visit([&](auto lengths) { batch_.lengths = copy_to(lengths_, lengths); }, batch.lengths);
  if (batch.weights) batch_.weights = copy_to(weights_, *batch.weights);
}

bool same_content(const Batch& a, const Batch& b) {
  const bool same_weights =
      a.weights && b.weights ? same_bits(*a.weights, *b.weights) : !a.weights && !b.weights;
  return same_weights && a.is_offsets == b.is_offsets && a.samples == b.samples &&
         std::visit([](auto x, auto y) { return same_bits(x, y); }, a.lengths, b.lengths) &&
         same_bits(a.ids, b.ids);
}

BatchShape::BatchShape(const Batch& batch, std::span<const std::string> keys)
    : samples_(count_samples(batch, keys)), keys_(keys.size()) {
  std::visit(
      [&]<typename T>(std::span<const T> given) {
        if (!batch.is_offsets) {
          measure(batch.ids.size(), keys, Lengths<T>{given.data()});
          return;
        }
        if (!given.empty() && given[0] != 0) {
          reject("feature ", quote_all(keys.first(keys.empty() ? 0 : 1)), ": offsets start at ", given[0],
                 ", not 0");
        }
        measure(batch.ids.size(), keys, Differences<T>{given.data()});
      },
      batch.lengths);
}

template <typename Length>
void BatchShape::measure(size_t ids, std::span<const std::string> names, const Length& length) {
  const size_t samples = samples_;
  offsets_ = Scratch<uint32_t>(keys_.size() * (samples + 1));
  struct Totals {
    uint64_t sum = 0;
    uint64_t bits = 0;  // of all lengths, or-ed
  };
  std::vector<Totals> totals(keys_.size());
  parallel_for(samples > 0 ? keys_.size() : 0, keys_.size() * samples / 16, [&](size_t k, int) {
    const size_t first = k * samples;
    const auto common = length(first);
    decltype(length(0)) differences = 0;
    for (size_t s = 0; s < samples; ++s) differences |= length(first + s) ^ common;
    if (differences == 0) {
      keys_[k].bags.length = static_cast<uint32_t>(common);
      totals[k] = {uint64_t{common} * samples, common};
      return;
    }
    uint32_t* offsets = &offsets_[k * (samples + 1)];
    uint64_t sum = offsets[0] = 0;
    for (size_t s = 0; s < samples; ++s) offsets[s + 1] = static_cast<uint32_t>(sum += length(first + s));
    keys_[k].bags.offsets = offsets;
    totals[k] = {sum, common | differences};
  });

  uint64_t sum = 0;
  size_t last_begun = 0;
  for (size_t k = 0; k < keys_.size(); ++k) {
    if (sum <= ids) last_begun = k;
    for (size_t s = 0; totals[k].bits > kMaxBatch && s < samples; ++s) {
      if (length(k * samples + s) > kMaxBatch) length.reject_bag(names[k], k * samples + s, s);
    }
    keys_[k].first_id = sum;
    keys_[k].ids = static_cast<uint32_t>(totals[k].sum);
    sum += totals[k].sum;
  }
  if (sum != ids) {
    const bool run_out = sum > ids && names.size() > 1;
    reject(names.size() == 1 ? "feature " : "features ", quote_all(names), ": lengths add up to ", sum,
           ", but there are ", ids, " ids", run_out ? ", which run out in " : "",
           run_out ? quote_all(names.subspan(last_begun, 1)) : "");
  }
}

}  // namespace hashbag
