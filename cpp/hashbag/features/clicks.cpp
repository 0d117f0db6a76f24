// Draws each synthetic sample from its own counter-based stream, so that any range can be made on any thread.
#include "hashbag/features/clicks.h"

#include <array>
#include <cmath>
#include <stdexcept>

#include "hashbag/cpu/parallel.h"
#include "hashbag/features/cells.h"

namespace hashbag::features {
namespace {

/// How many tokens each column of the Criteo Kaggle set has.
constexpr std::array<double, kClickSparseFeatures> kTokens = {
    1460, 583,   10131227, 2202608, 305,  24,   12517, 633,     3,  93145, 5683,   8351593, 3194,
    27,   14992, 5461306,  10,      5652, 2173, 4,     7046547, 18, 15,    286181, 105,     142572};

// The bias makes clicks the minority, as in that set.
constexpr double kBias = -1.4;
constexpr double kIdWeight = 0.4;
constexpr double kDenseWeight = 0.15;
constexpr double kPairWeight = 1.0;
constexpr double kLargestLogCount = 6;

/// A hidden weight in [-1, 1).
double planted(uint64_t world, uint64_t key) { return 2 * unit_interval(mix64(world ^ mix64(key))) - 1; }

void generate_one(uint64_t world, uint64_t number, const SampleBuffers& out, size_t sample) {
  uint64_t state = mix64(world + mix64(number));
  const auto uniform = [&] { return unit_interval(mix64(state += kGolden)); };
  double logit = kBias;

  for (size_t f = 0; f < kClickDenseFeatures; ++f) {
    const float value = compress(std::floor(std::exp(uniform() * kLargestLogCount)) - 1);
    out.dense[sample * kClickDenseFeatures + f] = value;
    logit += kDenseWeight * planted(world, f) * (value - kLargestLogCount / 2);
  }

  std::array<double, kClickSparseFeatures> weights{};
  for (size_t f = 0; f < kClickSparseFeatures; ++f) {
    // A log-uniform rank follows Zipf's law: a few tokens are everywhere and most are rare.
    const auto rank = static_cast<uint64_t>(std::pow(kTokens[f] + 1, uniform()));
    const uint64_t id = mix64(rank * kClickSparseFeatures + f);
    out.ids[sample * kClickSparseFeatures + f] = static_cast<int64_t>(id);
    weights[f] = planted(world, id);
    logit += kIdWeight * weights[f];
  }
  logit += kPairWeight * weights[0] * weights[1];
  out.labels[sample] = uniform() * (1 + std::exp(-logit)) < 1 ? 1.0F : 0.0F;
}

}  // namespace

void generate_clicks(uint64_t seed, uint64_t first, const SampleBuffers& out) {
  if (!out.has_shape(kClickDenseFeatures, kClickSparseFeatures)) {
    throw std::invalid_argument("generate_clicks: each sample needs room for 13 dense values and 26 ids");
  }
  const uint64_t world = mix64(seed + kGolden);
  parallel_ranges(out.labels.size(), 1024, [&](size_t begin, size_t end) {
    for (size_t sample = begin; sample < end; ++sample) generate_one(world, first + sample, out, sample);
  });
}

}  // namespace hashbag::features
