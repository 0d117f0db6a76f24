// What tests can set and see of the emulated GPUs. Their memory is the host's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace hashbag::emulator {

/// Seeds the order in which blocks, warps and lanes run.
void shuffle(uint64_t seed);

/// Whether work stays queued until the host waits for it, as it may on a GPU. At first it runs at once, so
/// that the host can use "device" memory directly.
void defer(bool on);

/// Makes allocations fail beyond this many bytes in all.
void limit_memory(size_t bytes);

struct Counts {
  uint64_t waits = 0;  ///< Of the host, for a stream, an event or a device.
  uint64_t allocations = 0;
  uint64_t launches = 0;
  size_t bytes_held = 0;
};
Counts counts();

}  // namespace hashbag::emulator
