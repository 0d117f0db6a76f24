// Groups equal ids without a sort and without a branch that depends on them.
//
// Every id writes its position into a direct-mapped array and reads back the winner. Those whose winner is
// another id go round again with another hash.
#pragma once

#include "hashbag/core/types.h"
#include "hashbag/cpu/scratch.h"

namespace hashbag {

/// Reusable, and for one thread at a time. Its results hold until the next run.
class Sieve {
 public:
  /// Puts the distinct ids in the order of their first occurrence, and returns how many there are. Writes to
  /// `starts`, which needs room for `count + 1`, where each one's occurrences begin once they are grouped.
  uint32_t run(const Id* ids, uint32_t count, uint32_t* starts);

  /// The first position of each distinct id.
  const uint32_t* firsts() const { return firsts_; }

  /// A function from an occurrence's position to its place once grouped. Equal ids keep their order.
  auto placer() const {
    return [begins = begins_, leaders = leaders_, ranks = ranks_](uint32_t i) {
      return begins[leaders[i]] + ranks[i];
    };
  }

 private:
  Scratch<uint32_t> memory_;
  uint32_t* leaders_ = nullptr;  ///< By position, the first position of the same id.
  uint32_t* ranks_ = nullptr;    ///< By position, how many occurrences of the same id come before.
  uint32_t* begins_ = nullptr;   ///< By leader, where its group begins.
  uint32_t* firsts_ = nullptr;
};

}  // namespace hashbag
