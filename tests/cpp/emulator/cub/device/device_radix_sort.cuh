// Stands in for CUB's stable sort.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <vector>

namespace cub {

struct DeviceRadixSort {
  static cudaError_t SortPairs(void* workspace, size_t& bytes, const uint32_t* keys, uint32_t* sorted_keys,
                               const uint32_t* values, uint32_t* sorted_values, uint32_t count, int first_bit,
                               int end_bit, cudaStream_t stream) {
    if (workspace == nullptr) return bytes = 1, cudaSuccess;
    return hashbag::emulator::launch(stream, [=] {
      std::vector<uint64_t> order(count);  // the key's bits, then the position
      for (size_t i = 0; i < order.size(); ++i)
        order[i] = (keys[i] & ((uint64_t{1} << end_bit) - 1)) >> first_bit << 32 | i;
      std::sort(order.data(), order.data() + count);
      for (size_t i = 0; i < order.size(); ++i) {
        sorted_keys[i] = keys[static_cast<uint32_t>(order[i])];
        sorted_values[i] = values[static_cast<uint32_t>(order[i])];
      }
    });
  }
};

}  // namespace cub
