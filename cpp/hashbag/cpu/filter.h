// A set of ids that is small enough to stay in cache: a Bloom filter with each id's bits in one word. It may
// claim about one in a hundred of the ids that it lacks. Its answers depend on the ids alone.
#pragma once

#include <span>
#include <vector>

#include "hashbag/core/hash.h"
#include "hashbag/core/types.h"

namespace hashbag {

class IdFilter {
 public:
  /// With room for `ids` ids.
  explicit IdFilter(size_t ids = 0) : words_(ids / 4 + 1) {}

  void add(std::span<const Id> ids) {
    uint64_t* const words = words_.data();
    const size_t count = words_.size();
    for (const Id id : ids) words[word(hash(id), count)] |= bits(hash(id));
  }

  /// A function that says whether the set may hold an id.
  auto tester() const {
    return [words = words_.data(), count = words_.size()](Id id) {
      return (~words[word(hash(id), count)] & bits(hash(id))) == 0;
    };
  }

 private:
  static uint64_t hash(Id id) {
    const uint64_t x = static_cast<uint64_t>(id) * kGolden;
    return (x ^ (x >> 32)) * kGolden;
  }
  static size_t word(uint64_t hash, size_t count) { return ((hash >> 32) * count) >> 32; }
  static uint64_t bits(uint64_t hash) {
    return uint64_t{1} << ((hash >> 26) & 63) | uint64_t{1} << ((hash >> 20) & 63) |
           uint64_t{1} << ((hash >> 14) & 63);
  }

  std::vector<uint64_t> words_;
};

}  // namespace hashbag
