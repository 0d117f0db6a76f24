// Groups equal ids without a sort and without a branch that depends on them.
//
// Every id writes its position into a direct-mapped array and reads back the winner. Those whose winner is
// another id go round again with another hash.
#pragma once

#include <span>

#include "hashbag/core/types.h"
#include "hashbag/cpu/scratch.h"

namespace hashbag {

/// Reusable, and for one thread at a time. Its results hold until the next run.
class Sieve {
 public:
  /// Returns the first position of each distinct id, in rising order. The caller may reorder them.
  std::span<uint32_t> run(const Id* ids, uint32_t count);

  /// By position, the first position of the same id.
  const uint32_t* leaders() const { return leaders_; }

  /// Groups the occurrences in the order that the first positions now have, and writes where each group
  /// begins and the last one ends. Call once a run.
  void group(uint32_t* starts);

  /// After `group`, a function from an occurrence's position to its place once grouped. Equal ids keep their
  /// order.
  auto placer() const {
    return [begins = begins_, leaders = leaders_, ranks = ranks_](uint32_t i) {
      return begins[leaders[i]] + ranks[i];
    };
  }

 private:
  Scratch<uint32_t> memory_;
  uint32_t* leaders_ = nullptr;
  uint32_t* ranks_ = nullptr;   ///< By position, how many occurrences of the same id come before.
  uint32_t* begins_ = nullptr;  ///< By leader, where its group begins.
  std::span<uint32_t> firsts_;
};

}  // namespace hashbag
