// AUC by counting ordered pairs in integers, and log loss in a form that cannot overflow.
#include "hashbag/features/metrics.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

namespace hashbag::features {
namespace {

void check_scores(std::span<const float> scores, std::span<const float> labels) {
  if (scores.size() != labels.size()) {
    throw std::invalid_argument("there are " + std::to_string(scores.size()) + " scores, but " +
                                std::to_string(labels.size()) + " labels");
  }
  if (!std::all_of(scores.begin(), scores.end(), [](float score) { return std::isfinite(score); })) {
    throw std::invalid_argument("a score is not finite");
  }
}

}  // namespace

std::optional<double> auc(std::span<const float> scores, std::span<const float> labels) {
  check_scores(scores, labels);
  std::vector<float> positives;
  std::vector<float> negatives;
  for (size_t i = 0; i < scores.size(); ++i) (labels[i] != 0 ? positives : negatives).push_back(scores[i]);
  if (positives.empty() || negatives.empty()) return std::nullopt;
  std::sort(positives.begin(), positives.end());
  std::sort(negatives.begin(), negatives.end());

  // A win is in both counts and a tie in one, so their sum is in half points.
  uint64_t half_points = 0;
  size_t below = 0;
  size_t not_above = 0;
  for (const float score : positives) {
    while (below < negatives.size() && negatives[below] < score) ++below;
    while (not_above < negatives.size() && negatives[not_above] <= score) ++not_above;
    half_points += below + not_above;
  }
  const double pairs = static_cast<double>(positives.size()) * static_cast<double>(negatives.size());
  return static_cast<double>(half_points) / (2 * pairs);
}

std::optional<double> log_loss(std::span<const float> logits, std::span<const float> labels) {
  check_scores(logits, labels);
  if (logits.empty()) return std::nullopt;
  double sum = 0;
  for (size_t i = 0; i < logits.size(); ++i) {
    const double against = labels[i] != 0 ? -logits[i] : logits[i];
    sum += std::max(against, 0.0) + std::log1p(std::exp(-std::abs(against)));
  }
  return sum / static_cast<double>(logits.size());
}

}  // namespace hashbag::features
