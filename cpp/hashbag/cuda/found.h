// What a lookup that has run holds on the device, and what its backward pass needs to know of it.
#pragma once

#include "hashbag/cuda/gpu.h"
#include "hashbag/cuda/mirror.h"
#include "hashbag/cuda/resident.h"
#include "hashbag/cuda/resident_kernels.h"

namespace hashbag::cuda {

struct ResidentLookup::Found {
  struct Reading {
    uint32_t table;
    uint32_t layer;
    size_t place;  ///< Among the keys of all layers.
    bool mean;
    bool trains;
    uint64_t version;  ///< The table's.
    Mirror::Load load;
  };

  std::vector<Reading> readings;  ///< By output.
  BatchView batch{};
  PoolTasks tasks{};
  Pinned memory;
};

/// Calls one of CUB's with the workspace that it asks for.
template <typename... Parameters, typename... Arguments>
void with_workspace(const Call& call, void (*primitive)(cudaStream_t, void*, size_t&, Parameters...),
                    const Arguments&... arguments) {
  size_t bytes = 0;
  primitive(call.stream(), nullptr, bytes, arguments...);
  primitive(call.stream(), call.allocate<std::byte>(bytes).get(), bytes, arguments...);
}

}  // namespace hashbag::cuda
