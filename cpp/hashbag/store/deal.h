// Gathers a table's occurrences from all of its contributions, and deals them into parts by a hash of the id.
#pragma once

#include <span>
#include <vector>

#include "hashbag/store/gradients.h"

namespace hashbag {

class Deal {
 public:
  struct Request {
    const TableGradient* gradient;
    uint64_t erasures;  ///< The table's count now. Rows found before a later erasure are dealt as kNoRow.
    uint32_t parts;
  };

  /// One part's occurrences, in their original order.
  struct Hand {
    uint32_t count;
    const Id* ids;
    const Row* rows;
    const Term* terms;
  };

  explicit Deal(std::span<const Request> requests);

  /// The parts of the first request, then those of the second, and so on.
  const std::vector<Hand>& hands() const { return hands_; }

 private:
  std::vector<Hand> hands_;
  Scratch<Id> ids_;
  Scratch<Row> rows_;
  Scratch<Term> terms_;
};

/// The most parts that one table is dealt into.
inline constexpr uint32_t kMaxParts = 256;

}  // namespace hashbag
