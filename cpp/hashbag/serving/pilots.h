// Finds a perfect hash for a set of ids.
#pragma once

#include <span>
#include <vector>

#include "hashbag/core/frozen.h"

namespace hashbag::serving {

struct Pilots {
  PerfectHash hash;
  std::vector<uint8_t> pilots;
  /// The ids in the order of their slots.
  std::vector<Id> ids;
};

/// The same ids give the same result on any number of threads. Throws std::invalid_argument for a repeated
/// id.
Pilots find_pilots(std::span<const Id> ids);

}  // namespace hashbag::serving
