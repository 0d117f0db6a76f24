// How kernels are launched, and how their threads divide the work.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "hashbag/core/types.h"
#include "hashbag/cuda/status.h"

#define HASHBAG_DEVICE __device__ __forceinline__
#ifdef __CUDACC__
#define HASHBAG_UNROLL _Pragma("unroll")
#else
#define HASHBAG_UNROLL
#endif

namespace hashbag::cuda {

inline constexpr uint32_t kWarp = 32, kBlock = 256, kAllLanes = 0xFFFFFFFF;
#ifdef __CUDACC__
/// Enough to fill any GPU several times over. It is a constant so that no result depends on the GPU.
inline constexpr size_t kMostBlocks = 16384;
#else
/// So few that small tests go round the kernels' loops.
inline constexpr size_t kMostBlocks = 3;
#endif
/// The columns that a thread takes at once.
inline constexpr uint32_t kQuad = 4;
/// The vectors whose loads a thread has in flight.
inline constexpr uint32_t kInFlight = 4;

template <typename T>
HASHBAG_SHARED T least(T a, T b) {
  return a < b ? a : b;
}

inline size_t blocks_for(size_t threads) { return (threads + kBlock - 1) / kBlock; }

template <typename... Parameters, typename... Arguments>
void launch(cudaStream_t stream, size_t blocks, void (*kernel)(Parameters...),
            const Arguments&... arguments) {
  if (blocks == 0) return;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<uint32_t>(blocks));
  config.blockDim = dim3(kBlock);
  config.stream = stream;
  must(cudaLaunchKernelEx(&config, kernel, arguments...));
}

HASHBAG_DEVICE size_t thread_number() { return size_t{blockIdx.x} * kBlock + threadIdx.x; }

/// The last `i` below `count` whose `values[i * stride]` is at most `value`. They rise from at most `value`.
HASHBAG_DEVICE uint32_t last_at_most(const uint32_t* values, size_t stride, uint32_t count, uint32_t value) {
  uint32_t low = 0;
  while (count > 1) {
    const uint32_t half = count / 2;
    if (values[(low + half) * stride] <= value) low += half;
    count -= half;
  }
  return low;
}

/// Log 2 of the lanes that share a vector of `dim` columns.
HASHBAG_SHARED uint32_t lane_bits(uint32_t dim) {
  uint32_t bits = 0;
  while ((1U << bits) < kWarp && (kQuad << bits) < dim) ++bits;
  return bits;
}

inline size_t blocks_for(size_t vectors, uint32_t dim, size_t most = kMostBlocks) {
  return least(blocks_for(vectors << lane_bits(dim)), most);
}

/// Adjacent lanes of a warp that work on one vector. The groups of a warp go their own ways.
struct Group {
  uint32_t lanes;
  uint32_t lane;
  uint32_t number;  ///< Among the `count` groups of `blocks` blocks.
  uint32_t count;

  HASHBAG_DEVICE Group(uint32_t dim, uint32_t block, uint32_t blocks) {
    const uint32_t bits = lane_bits(dim);
    lanes = 1U << bits;
    lane = threadIdx.x & (lanes - 1);
    number = (block * kBlock + threadIdx.x) >> bits;
    count = (blocks * kBlock) >> bits;
  }
  HASHBAG_DEVICE explicit Group(uint32_t dim) : Group(dim, blockIdx.x, gridDim.x) {}

  HASHBAG_DEVICE uint32_t first_column() const { return lane * kQuad; }
  HASHBAG_DEVICE uint32_t column_step() const { return lanes * kQuad; }

  // Every lane of the group must call the next two, and gets the same bits.

  HASHBAG_DEVICE float sum(float value) const {
    for (uint32_t apart = lanes / 2; apart > 0; apart /= 2)
      value += __shfl_xor_sync(mask(), value, static_cast<int>(apart));
    return value;
  }
  HASHBAG_DEVICE float first(float value) const {
    return __shfl_sync(mask(), value, static_cast<int>(first_lane()));
  }

 private:
  HASHBAG_DEVICE uint32_t first_lane() const { return threadIdx.x % kWarp - lane; }
  HASHBAG_DEVICE uint32_t mask() const { return (kAllLanes >> (kWarp - lanes)) << first_lane(); }
};

}  // namespace hashbag::cuda
