// The Device of store/device.h on an NVIDIA GPU. Link `hashbag_cuda`; this header needs no CUDA toolkit.
//
// Every call leaves the caller's current CUDA device as it was. Calls on one GPU run in the order in which
// they were made, even if they are on different streams.
#pragma once

#include <memory>
#include <string>

#include "hashbag/store/device.h"

namespace hashbag::cuda {

/// Zero on a machine without a GPU or a driver.
int device_count() noexcept;

/// Why GPU `ordinal` cannot be used; empty if it can.
std::string why_unusable(int ordinal = 0);

/// The one Device of a GPU. Throws std::runtime_error with `why_unusable`.
std::shared_ptr<Device> device(int ordinal);

/// Sets the `cudaStream_t` on which this thread's later calls on a GPU queue their work. At first it is null,
/// the default stream.
void set_stream(int ordinal, void* stream);

}  // namespace hashbag::cuda
