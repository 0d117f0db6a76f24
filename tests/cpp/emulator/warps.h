// Runs a kernel's threads on the CPU, and supplies the types and primitives that kernels use.
//
// A block's threads are fibers. They start in a shuffled order, and give way where they wait for their warp
// and, at random, before an atomic operation.
#pragma once

#include <cstdint>
#include <functional>

// NOLINTBEGIN(bugprone-reserved-identifier)
#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

struct dim3 {
  dim3(uint32_t first = 1) noexcept : x(first) {}
  uint32_t x;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};

// One kernel runs at a time.
inline dim3 threadIdx, blockIdx, gridDim;

namespace hashbag::emulator {

void run_grid(uint32_t blocks, uint32_t threads, const std::function<void()>& thread);

/// Waits for the lanes of `mask`, and returns the value that each gave, by lane. Aborts if they never come.
const uint32_t* exchange(uint32_t mask, uint32_t value);
/// The value of `lane`, which must be in `mask`.
uint32_t value_of(uint32_t mask, uint32_t value, uint32_t lane);
void maybe_yield();

template <typename Change>
uint32_t atomically(uint32_t* word, const Change& change) {
  maybe_yield();
  const uint32_t before = *word;
  *word = change(before);
  return before;
}

}  // namespace hashbag::emulator

template <typename T>
T __shfl_sync(uint32_t mask, T value, int lane) {
  return __builtin_bit_cast(T, hashbag::emulator::value_of(mask, __builtin_bit_cast(uint32_t, value), lane));
}
template <typename T>
T __shfl_xor_sync(uint32_t mask, T value, int apart) {
  return __shfl_sync(mask, value, static_cast<int>(threadIdx.x % 32) ^ apart);
}
inline uint32_t __match_any_sync(uint32_t mask, uint32_t value) {
  const uint32_t* values = hashbag::emulator::exchange(mask, value);
  uint32_t same = 0;
  for (uint32_t lane = 0; lane < 32; ++lane) same |= uint32_t{values[lane] == value} << lane;
  return same & mask;
}
inline void __threadfence_system() {}
inline int __popc(uint32_t bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
// NOLINTEND(bugprone-reserved-identifier)

inline uint32_t atomicAdd(uint32_t* word, uint32_t value) {
  return hashbag::emulator::atomically(word, [=](uint32_t old) { return old + value; });
}
inline uint32_t atomicOr(uint32_t* word, uint32_t value) {
  return hashbag::emulator::atomically(word, [=](uint32_t old) { return old | value; });
}
inline uint32_t atomicMax(uint32_t* word, uint32_t value) {
  return hashbag::emulator::atomically(word, [=](uint32_t old) { return old < value ? value : old; });
}
inline uint32_t atomicCAS(uint32_t* word, uint32_t expected, uint32_t value) {
  return hashbag::emulator::atomically(word, [=](uint32_t old) { return old == expected ? value : old; });
}
