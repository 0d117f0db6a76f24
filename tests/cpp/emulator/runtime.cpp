#include <cuda_runtime.h>

#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "emulator.h"

using Work = std::function<void()>;

struct EmulatedGraph {
  std::vector<Work> nodes;
};
struct EmulatedStream {
  std::unique_ptr<EmulatedGraph> capture;
};
struct EmulatedEvent {
  uint64_t after = 0;  ///< How much work had been queued when it was recorded.
};

namespace hashbag::emulator {
namespace {

constexpr int kDevices = 2;
thread_local int current_device = 0;

struct Machine {
  std::recursive_mutex mutex;
  std::deque<Work> queue;
  uint64_t finished = 0;
  bool deferred = false;
  size_t limit = SIZE_MAX;
  Counts counts;
  std::map<const void*, size_t> allocations;
  std::deque<EmulatedStream> streams;
  std::deque<EmulatedEvent> events;

  void run_until(uint64_t end = UINT64_MAX) {
    for (; !queue.empty() && finished < end; ++finished, queue.pop_front()) queue.front()();
  }
};

/// The machine, locked until the end of the scope.
struct Locked {
  static Machine& machine() {
    static auto* const only = new Machine;  // outlives whatever frees memory at exit
    return *only;
  }
  Machine* operator->() const { return &machine(); }

  std::lock_guard<std::recursive_mutex> lock{machine().mutex};
};

bool capturing(cudaStream_t stream) { return stream != nullptr && stream->capture; }

cudaError_t enqueue(cudaStream_t stream, Work work) {
  const Locked machine;
  if (capturing(stream)) {
    stream->capture->nodes.push_back(std::move(work));
  } else {
    machine->queue.push_back(std::move(work));
    if (!machine->deferred) machine->run_until();
  }
  return cudaSuccess;
}

cudaError_t wait_until(uint64_t end) {
  const Locked machine;
  ++machine->counts.waits;
  machine->run_until(end);
  return cudaSuccess;
}

}  // namespace

void defer(bool on) {
  const Locked machine;
  machine->run_until();
  machine->deferred = on;
}

void limit_memory(size_t bytes) { Locked()->limit = bytes; }
Counts counts() { return Locked()->counts; }

cudaError_t launch(cudaStream_t stream, Work work) {
  ++Locked()->counts.launches;
  return enqueue(stream, std::move(work));
}

}  // namespace hashbag::emulator

using namespace hashbag::emulator;

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorStreamCaptureUnsupported ? "operation not permitted when stream is capturing"
                                                     : "invalid argument";
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = kDevices, cudaSuccess; }
cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int ordinal) { return current_device = ordinal, cudaSuccess; }
cudaError_t cudaDeviceSynchronize() { return wait_until(UINT64_MAX); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  *stream = &Locked()->streams.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return capturing(stream) ? cudaErrorStreamCaptureUnsupported : cudaDeviceSynchronize();
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t /*event*/, unsigned /*flags*/) {
  return capturing(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = &Locked()->events.emplace_back();
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (capturing(stream)) return cudaErrorStreamCaptureUnsupported;
  const Locked machine;
  event->after = machine->finished + machine->queue.size();
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return Locked()->finished >= event->after ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_until(event->after); }

cudaError_t cudaMallocFromPoolAsync(void** memory, size_t bytes, cudaMemPool_t /*pool*/,
                                    cudaStream_t stream) {
  constexpr size_t kAlignment = 256;
  constexpr int kPoison = 0xFF;  // a NaN as a float, and far out of range as an index
  if (capturing(stream)) return cudaErrorStreamCaptureUnsupported;
  const Locked machine;
  if (bytes > machine->limit || machine->counts.bytes_held > machine->limit - bytes ||
      posix_memalign(memory, kAlignment, bytes) != 0) {
    return cudaErrorMemoryAllocation;
  }
  std::memset(*memory, kPoison, bytes);
  machine->allocations[*memory] = bytes;
  machine->counts.bytes_held += bytes;
  ++machine->counts.allocations;
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  if (capturing(stream)) return cudaErrorStreamCaptureUnsupported;
  return enqueue(stream, [memory] {
    const Locked machine;
    machine->counts.bytes_held -= machine->allocations.extract(memory).mapped();
    std::free(memory);
  });
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, unsigned /*flags*/) {
  *memory = std::malloc(bytes);
  return *memory != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}
cudaError_t cudaFreeHost(void* memory) { return std::free(memory), cudaSuccess; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* memory) {
  const Locked machine;
  const auto at = std::make_reverse_iterator(machine->allocations.upper_bound(memory));
  const bool ours =
      at != machine->allocations.rend() && memory < static_cast<const char*>(at->first) + at->second;
  attributes->type = ours ? cudaMemoryTypeDevice : cudaMemoryTypeUnregistered;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  if (stream == nullptr) return cudaErrorStreamCaptureUnsupported;
  stream->capture = std::make_unique<EmulatedGraph>();
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  return *graph = stream->capture.release(), cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* runnable, cudaGraph_t graph, unsigned long long /*flags*/) {
  return *runnable = graph, cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  for (const Work& node : graph->nodes) enqueue(stream, node);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) { return delete graph, cudaSuccess; }
