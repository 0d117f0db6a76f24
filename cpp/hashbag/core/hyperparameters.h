// An optimizer's settings as users give them, and the coefficients that the rules take.
#pragma once

#include <cmath>
#include <string>

#include "hashbag/core/formats.h"
#include "hashbag/core/rules.h"

namespace hashbag {

/// One table's settings for one step. An algorithm ignores those that it lacks.
struct Hyperparameters {
  double lr = 0.01;
  double eps = 1e-10;
  double weight_decay = 0;
  double initial_accumulator = 0;
  double beta1 = 0.9;
  double beta2 = 0.999;
  /// Counts from 1; for Adam's bias correction.
  int64_t step = 1;
  double gradient_scale = 1;

  /// Throws std::invalid_argument, naming the table and the field.
  void validate(const std::string& table) const;
};

/// `clipped` scales the gradient further.
HASHBAG_SHARED Coefficients coefficients(Algorithm algorithm, const Hyperparameters& h, uint64_t table_key,
                                         float clipped) {
  const bool is_adam = algorithm == Algorithm::kAdam || algorithm == Algorithm::kRowwiseAdam;
  const auto bias = [&](double beta) { return is_adam ? 1 - pow(beta, static_cast<double>(h.step)) : 1; };
  const auto narrow = [](double value) { return static_cast<float>(value); };
  return {.gradient_scale = narrow(h.gradient_scale * clipped),
          .kept = narrow(1 - h.lr * h.weight_decay),
          .rate = narrow(h.lr / bias(h.beta1)),
          .eps = narrow(h.eps),
          .initial_accumulator = narrow(h.initial_accumulator),
          .beta1 = narrow(h.beta1),
          .rest1 = narrow(1 - h.beta1),
          .beta2 = narrow(h.beta2),
          .rest2 = narrow(1 - h.beta2),
          .correction2 = narrow(1 / bias(h.beta2)),
          .rounding_key = RoundingNoise::step_key(table_key, h.step)};
}

}  // namespace hashbag
