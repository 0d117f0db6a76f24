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
  /// Numbers the distinct ids from 0, in an order that depends on the ids alone, and returns how many there
  /// are. `starts` needs room for `count + 1` entries: `starts[g + 1]` receives the number of occurrences in
  /// all groups before g, so that a counting sort which advances it leaves `starts` as the groups' offsets.
  uint32_t run(const Id* ids, uint32_t count, uint32_t* starts);

  /// The group of each position.
  const uint32_t* groups() const { return groups_; }
  /// The first position of each group.
  const uint32_t* firsts() const { return firsts_; }

 private:
  Scratch<uint32_t> memory_;
  uint32_t* groups_ = nullptr;
  uint32_t* firsts_ = nullptr;
};

}  // namespace hashbag
