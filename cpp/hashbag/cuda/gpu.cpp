#include "hashbag/cuda/gpu.h"

#include <algorithm>
#include <cstdio>

#include "hashbag/core/errors.h"
#include "hashbag/cuda/device.h"
#include "hashbag/cuda/status.h"

namespace hashbag::cuda {
namespace {

thread_local cudaStream_t streams[Gpu::kMost] = {};

struct OutOfMemory : std::bad_alloc {
  const char* what() const noexcept override { return "the GPU is out of memory"; }
};

cudaMemPool_t make_pool(int ordinal, uint64_t kept_bytes) {
  cudaMemPoolProps properties{};
  properties.allocType = cudaMemAllocationTypePinned;
  properties.location.type = cudaMemLocationTypeDevice;
  properties.location.id = ordinal;
  cudaMemPool_t pool{};
  must(cudaMemPoolCreate(&pool, &properties));
  must(cudaMemPoolSetAttribute(pool, cudaMemPoolAttrReleaseThreshold, &kept_bytes));
  return pool;
}

}  // namespace

void must(cudaError_t status) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or CUB would take it for its own
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory();
  reject<std::runtime_error>("CUDA: ", cudaGetErrorString(status));
}

void set_stream(int ordinal, void* stream) {
  if (ordinal < 0 || ordinal >= Gpu::kMost) reject("there is no GPU ", ordinal);
  streams[ordinal] = static_cast<cudaStream_t>(stream);
}

void Gpu::open() {
  lasting_ = make_pool(ordinal_, 0);
  scratch_ = make_pool(ordinal_, UINT64_MAX);
  must(cudaStreamCreateWithFlags(&aside_, cudaStreamNonBlocking));
  must(cudaEventCreateWithFlags(&done_, cudaEventDisableTiming));
  staging_.open();
  opened_ = true;
}

void Gpu::fail(const char* why) noexcept {
  const std::lock_guard lock(mutex_);
  if (failure_[0] == 0) std::snprintf(failure_, sizeof(failure_), "%s", why);
}

void Gpu::release(void* memory) noexcept {
  try {
    const Call call(*this, Call::Unchecked{});
    call.uncaptured([&](cudaStream_t stream) { must(cudaFreeAsync(memory, stream)); });
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

Call::Current::Current(int ordinal) {
  int found = 0;
  must(cudaGetDevice(&found));
  must(cudaSetDevice(ordinal));
  if (found != ordinal) before = found;
  cudaThreadExchangeStreamCaptureMode(&mode);
}

Call::Current::~Current() {
  cudaThreadExchangeStreamCaptureMode(&mode);
  if (before >= 0) cudaSetDevice(before);
}

Call::Call(Gpu& gpu, Unchecked /*tag*/) : gpu_(gpu), lock_(gpu.mutex_), stream_(streams[gpu.ordinal_]) {
  if (const Call* outer = gpu.outermost_) {
    stream_ = outer->stream_;
    capturing_ = outer->capturing_;
    return;
  }
  current_.emplace(gpu.ordinal_);
  if (!gpu.opened_) gpu.open();
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  must(cudaStreamIsCapturing(stream_, &status));
  capturing_ = status != cudaStreamCaptureStatusNone;
  if (!capturing_ && stream_ != gpu.latest_) {
    must(cudaStreamWaitEvent(stream_, gpu.done_, 0));
    gpu.latest_ = stream_;
  }
  gpu.outermost_ = this;
}

Call::Call(Gpu& gpu, Pinned* pinned) : Call(gpu, Unchecked{}) {
  pinned_ = pinned;
  if (gpu.failure_[0] != 0)
    reject<std::runtime_error>("GPU ", gpu.ordinal_, " failed in an earlier call: ", gpu.failure_);
  if (pinned == nullptr) refuse_capture("work that the host directs");
}

Call::~Call() {
  if (!current_) return;
  gpu_.outermost_ = nullptr;
  if (capturing_) return;
  if (const cudaError_t status = cudaEventRecord(gpu_.done_, stream_); status != cudaSuccess)
    gpu_.fail(cudaGetErrorString(status));
}

void Call::refuse_capture(const char* what) const {
  if (capturing_) reject<std::runtime_error>(what, " cannot be captured in a CUDA graph");
}

template <typename Queue>
void Call::uncaptured(const Queue& queue) const {
  if (!capturing_) return queue(stream_);
  must(cudaStreamWaitEvent(gpu_.aside_, gpu_.done_, 0));
  queue(gpu_.aside_);
  must(cudaStreamSynchronize(gpu_.aside_));
}

Bytes Call::allocate_bytes(size_t bytes, bool zeroed) const {
  void* memory = nullptr;
  bytes = std::max<size_t>(bytes, 1);
  uncaptured([&](cudaStream_t stream) {
    const cudaMemPool_t pool = zeroed ? gpu_.lasting_ : gpu_.scratch_;
    cudaError_t status = cudaMallocFromPoolAsync(&memory, bytes, pool, stream);
    if (status == cudaErrorMemoryAllocation) {
      cudaGetLastError();
      must(cudaStreamSynchronize(stream));
      for (const cudaMemPool_t held : {gpu_.lasting_, gpu_.scratch_}) must(cudaMemPoolTrimTo(held, 0));
      status = cudaMallocFromPoolAsync(&memory, bytes, pool, stream);
    }
    must(status);
    if (zeroed) must(cudaMemsetAsync(memory, 0, bytes, stream));
  });
  Bytes owned(static_cast<std::byte*>(memory), [gpu = &gpu_](void* freed) { gpu->release(freed); });
  if (capturing_) pinned_->push_back(owned);
  return owned;
}

void Call::send(void* to, const void* from, size_t bytes) const {
  uncaptured([&](cudaStream_t stream) { gpu_.staging_.send(to, from, bytes, stream); });
}

void Call::fetch(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  refuse_capture("reading a result");
  must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
  wait();
}

void Call::copy(void* to, const void* from, size_t bytes) const {
  if (bytes > 0) must(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_));
}

void Call::clear(void* memory, size_t bytes) const {
  if (bytes > 0) must(cudaMemsetAsync(memory, 0, bytes, stream_));
}

void Call::wait() const {
  refuse_capture("waiting for the GPU");
  must(cudaStreamSynchronize(stream_));
}

}  // namespace hashbag::cuda
