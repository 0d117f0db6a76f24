// Generates clicks of Criteo's shape, with a planted signal for a model to find.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hashbag/features/samples.h"

namespace hashbag::features {

inline constexpr size_t kClickDenseFeatures = 13;
inline constexpr size_t kClickSparseFeatures = 26;

/// Fills `out` with the samples numbered from `first`. A sample depends only on the seed and its number.
/// The log-odds of a click add up a weight for each id, a slope for each dense value, and a product of two
/// ids' weights.
void generate_clicks(uint64_t seed, uint64_t first, const SampleBuffers& out);

}  // namespace hashbag::features
