// Turns a batch of text rows into labels, dense values and ids.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "hashbag/features/arrow.h"
#include "hashbag/features/samples.h"

namespace hashbag::features {

/// The position in the batch of each column that is used.
struct ColumnRoles {
  size_t label = 0;
  std::vector<size_t> dense;
  std::vector<size_t> sparse;
};

enum class Fault : uint8_t { kLabel, kNumber, kLineBreak };

struct BadCell {
  size_t row = 0;
  size_t column = 0;
  Fault fault = Fault::kLabel;
};

struct Encoded {
  size_t samples = 0;
  /// The first cell that cannot be read. If there is one, the buffers hold nothing of use.
  std::optional<BadCell> bad_cell;
};

/// Writes one sample for each row that is not blank. `out` must have room for all rows of the batch.
Encoded encode(const TextBatch& batch, const ColumnRoles& roles, const SampleBuffers& out);

}  // namespace hashbag::features
