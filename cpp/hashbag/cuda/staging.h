// A ring of pinned memory through which host arrays reach the device without the host waiting for it.
#pragma once

#include <cuda_runtime.h>

#include <array>
#include <cstddef>

namespace hashbag::cuda {

class Staging {
 public:
  void open();

  /// `stream` must be ordered after those of all earlier calls. It waits only if the whole ring is in use.
  void send(void* to, const void* from, size_t bytes, cudaStream_t stream);

 private:
  static constexpr size_t kSegments = 8, kSegmentBytes = size_t{4} << 20;

  std::byte* memory_ = nullptr;
  std::array<cudaEvent_t, kSegments> sent_{};
  size_t segment_ = 0;
  size_t used_ = 0;
};

}  // namespace hashbag::cuda
