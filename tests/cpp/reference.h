// One table and its optimizer in double precision and plain loops, written from the documented formulas.
#pragma once

#include <cmath>
#include <map>
#include <vector>

#include "hashbag/hashbag.h"

namespace hashbag {

using Values = std::vector<double>;

struct Reference {
  struct Entry {
    Values weights;
    Values first;
    Values second;
  };

  size_t dim;
  std::map<Id, Entry> rows{};
  std::map<Id, Values> gradients{};

  void write(Id id, const float* values) {
    rows[id] = {Values(values, values + dim), Values(dim), Values(dim)};
  }

  void add_gradient(Id id, const float* gradient, double weight) {
    Values& sum = gradients.try_emplace(id, dim).first->second;
    for (size_t c = 0; c < dim; ++c) sum[c] += weight * gradient[c];
  }

  double squared_norm() const {
    double total = 0;
    for (const auto& [id, gradient] : gradients) total += squares(gradient);
    return total;
  }

  void step(Algorithm algorithm, const Hyperparameters& h) {
    const bool rowwise = algorithm == Algorithm::kRowwiseAdagrad || algorithm == Algorithm::kRowwiseAdam;
    for (const auto& [id, g] : gradients) {
      auto& [w, m, v] = rows.at(id);
      const double mean_square = squares(g) / static_cast<double>(dim);
      for (size_t c = 0; c < dim; ++c) {
        const double square = rowwise ? mean_square : g[c] * g[c];
        double direction = g[c];
        if (algorithm == Algorithm::kAdagrad || algorithm == Algorithm::kRowwiseAdagrad) {
          v[c] += square;
          direction /= std::sqrt(v[c] + h.initial_accumulator) + h.eps;
        } else if (algorithm != Algorithm::kSgd) {
          m[c] = h.beta1 * m[c] + (1 - h.beta1) * g[c];
          v[c] = h.beta2 * v[c] + (1 - h.beta2) * square;
          direction = m[c] / (1 - std::pow(h.beta1, h.step)) /
                      (std::sqrt(v[c] / (1 - std::pow(h.beta2, h.step))) + h.eps);
        }
        w[c] -= h.lr * (direction + h.weight_decay * w[c]);
      }
    }
    gradients.clear();
  }

  static double squares(const Values& values) {
    double total = 0;
    for (const double value : values) total += value * value;
    return total;
  }
};

}  // namespace hashbag
