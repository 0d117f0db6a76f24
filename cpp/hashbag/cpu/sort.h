// Sorts a table's ids for export. Training never sorts.
#pragma once

#include <span>

#include "hashbag/core/types.h"

namespace hashbag {

void sort_ids(std::span<Id> ids);

}  // namespace hashbag
