// The optimizers' update rules, each written once for scalars, CPU vectors and GPU threads.
//
// A rule keeps `kPerValue` state values for each weight and `kPerRow` for each row, all starting at zero.
// `row_factor` runs once a row, and `change` gives what to subtract from each weight.
#pragma once

#include "hashbag/core/types.h"

namespace hashbag {

enum class Algorithm : uint8_t { kSgd, kAdagrad, kRowwiseAdagrad, kAdam, kRowwiseAdam };

/// One step's hyperparameters, in the form that the rules use.
struct Coefficients {
  float gradient_scale;
  float kept;  ///< 1 - lr * weight_decay
  float rate;  ///< lr, over Adam's first bias correction
  float eps;
  float initial_accumulator;
  float beta1, rest1;  ///< rest = 1 - beta, rounded once
  float beta2, rest2;
  float correction2;      ///< 1 / (1 - beta2^t)
  uint64_t rounding_key;  ///< RoundingNoise::step_key
};

namespace rules {

struct Sgd {
  static constexpr uint32_t kPerValue = 0, kPerRow = 0;

  template <typename Math, typename T>
  static HASHBAG_SHARED T change(const Coefficients& c, T gradient, T* /*state*/, float /*factor*/) {
    return gradient * c.rate;
  }
};

struct Adagrad {
  static constexpr uint32_t kPerValue = 1, kPerRow = 0;

  /// Adds to the sum of squares and returns the divisor.
  template <typename Math, typename T>
  static HASHBAG_SHARED T divisor(const Coefficients& c, T square, T& sum) {
    sum += square;
    return Math::sqrt(sum + c.initial_accumulator) + c.eps;
  }
  template <typename Math, typename T>
  static HASHBAG_SHARED T change(const Coefficients& c, T gradient, T* state, float /*factor*/) {
    return gradient * c.rate / divisor<Math>(c, gradient * gradient, state[0]);
  }
};

struct RowwiseAdagrad {
  static constexpr uint32_t kPerValue = 0, kPerRow = 1;

  template <typename Math>
  static HASHBAG_SHARED float row_factor(const Coefficients& c, float mean_square, float& state) {
    return c.rate / Adagrad::divisor<Math>(c, mean_square, state);
  }
  template <typename Math, typename T>
  static HASHBAG_SHARED T change(const Coefficients& /*c*/, T gradient, T* /*state*/, float factor) {
    return gradient * factor;
  }
};

struct Adam {
  static constexpr uint32_t kPerValue = 2, kPerRow = 0;

  template <typename T>
  static HASHBAG_SHARED T momentum(const Coefficients& c, T gradient, T& average) {
    return average = average * c.beta1 + gradient * c.rest1;
  }
  template <typename Math, typename T>
  static HASHBAG_SHARED T divisor(const Coefficients& c, T square, T& average) {
    average = average * c.beta2 + square * c.rest2;
    return Math::sqrt(average * c.correction2) + c.eps;
  }
  template <typename Math, typename T>
  static HASHBAG_SHARED T change(const Coefficients& c, T gradient, T* state, float /*factor*/) {
    return momentum(c, gradient, state[0]) * c.rate / divisor<Math>(c, gradient * gradient, state[1]);
  }
};

struct RowwiseAdam {
  static constexpr uint32_t kPerValue = 1, kPerRow = 1;

  template <typename Math>
  static HASHBAG_SHARED float row_factor(const Coefficients& c, float mean_square, float& state) {
    return c.rate / Adam::divisor<Math>(c, mean_square, state);
  }
  template <typename Math, typename T>
  static HASHBAG_SHARED T change(const Coefficients& c, T gradient, T* state, float factor) {
    return Adam::momentum(c, gradient, state[0]) * factor;
  }
};

/// The new value of a weight, or of a vector of them.
template <typename Rule, typename Math, typename T>
HASHBAG_SHARED T updated(const Coefficients& c, T weight, T gradient, T* state, float factor) {
  return weight * c.kept - Rule::template change<Math>(c, gradient, state, factor);
}

/// Floats of state for one row: `kPerValue` runs of `dim`, then the per-row values.
template <typename Rule>
HASHBAG_SHARED uint32_t state_width(Rule /*rule*/, uint32_t dim) {
  return Rule::kPerValue * dim + Rule::kPerRow;
}

/// Calls `body` with the rule of `algorithm`. For host code.
template <typename Body>
auto visit(Algorithm algorithm, const Body& body) {
  switch (algorithm) {
    case Algorithm::kAdagrad:
      return body(Adagrad{});
    case Algorithm::kRowwiseAdagrad:
      return body(RowwiseAdagrad{});
    case Algorithm::kAdam:
      return body(Adam{});
    case Algorithm::kRowwiseAdam:
      return body(RowwiseAdam{});
    default:
      return body(Sgd{});
  }
}

}  // namespace rules
}  // namespace hashbag
