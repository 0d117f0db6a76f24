// The squared norm of summed gradients, from the launch to the number.
#pragma once

#include <numeric>

#include "hashbag/cuda/gpu.h"
#include "hashbag/cuda/kernels.h"

namespace hashbag::cuda {

/// Waits.
inline double fetch_squared_norm(const Call& call, const Sums& sums, bool with_absent) {
  const Buffer<double> parts = call.allocate<double>(norm_parts(sums));
  squared_norm(call.stream(), sums, with_absent, parts.get());
  const std::vector<double> totals = call.download(parts.get(), norm_parts(sums));
  return std::accumulate(totals.begin(), totals.end(), 0.0);
}

}  // namespace hashbag::cuda
