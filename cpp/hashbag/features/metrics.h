// Scores a binary classifier. A label is positive if it is not zero. Both functions throw
// std::invalid_argument if the lengths differ or a score is not finite.
#pragma once

#include <optional>
#include <span>

namespace hashbag::features {

/// The exact chance that a positive outscores a negative, a tie counting half. Nothing without both classes.
std::optional<double> auc(std::span<const float> scores, std::span<const float> labels);

/// The mean cross-entropy in nats. Nothing without samples.
std::optional<double> log_loss(std::span<const float> logits, std::span<const float> labels);

}  // namespace hashbag::features
