#include "hashbag/cuda/staging.h"

#include <algorithm>
#include <cstring>

#include "hashbag/cuda/status.h"

namespace hashbag::cuda {

void Staging::open() {
  void* memory = nullptr;
  must(cudaHostAlloc(&memory, kSegments * kSegmentBytes, cudaHostAllocDefault));
  memory_ = static_cast<std::byte*>(memory);
  for (cudaEvent_t& event : sent_) must(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
}

void Staging::send(void* to, const void* from, size_t bytes, cudaStream_t stream) {
  constexpr size_t kLine = 64;
  for (size_t done = 0; done < bytes;) {
    if (used_ == kSegmentBytes) {
      must(cudaEventRecord(sent_[segment_], stream));
      const size_t next = (segment_ + 1) % kSegments;
      if (cudaEventQuery(sent_[next]) != cudaSuccess) {
        cudaGetLastError();
        must(cudaEventSynchronize(sent_[next]));
      }
      segment_ = next;
      used_ = 0;
    }
    const size_t piece = std::min(bytes - done, kSegmentBytes - used_);
    std::byte* staged = memory_ + segment_ * kSegmentBytes + used_;
    std::memcpy(staged, static_cast<const std::byte*>(from) + done, piece);
    must(cudaMemcpyAsync(static_cast<std::byte*>(to) + done, staged, piece, cudaMemcpyDefault, stream));
    used_ += (piece + kLine - 1) / kLine * kLine;
    done += piece;
  }
}

}  // namespace hashbag::cuda
