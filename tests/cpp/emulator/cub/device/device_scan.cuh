// Stands in for CUB's scan.
#pragma once

#include <cuda_runtime.h>

#include <numeric>

namespace cub {

struct DeviceScan {
  template <typename T, typename Add>
  static cudaError_t ExclusiveScan(void* workspace, size_t& bytes, const T* from, T* to, Add add, T first,
                                   uint32_t count, cudaStream_t stream) {
    if (workspace == nullptr) return bytes = 1, cudaSuccess;
    return hashbag::emulator::launch(stream,
                                     [=] { std::exclusive_scan(from, from + count, to, first, add); });
  }
};

}  // namespace cub
