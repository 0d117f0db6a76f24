// Turns the CUDA runtime's errors into exceptions.
#pragma once

#include <cuda_runtime.h>

namespace hashbag::cuda {

/// Throws std::bad_alloc for a lack of memory, and otherwise std::runtime_error.
void must(cudaError_t status);

}  // namespace hashbag::cuda
