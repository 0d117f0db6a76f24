// What standin.py needs of the emulator, through ctypes. Only an extension built with HASHBAG_EMULATOR has
// it.
#include <cuda_runtime.h>

#include "emulator.h"

#pragma GCC visibility push(default)
extern "C" {

uint64_t hashbag_waits() { return hashbag::emulator::counts().waits; }
size_t hashbag_bytes_held() { return hashbag::emulator::counts().bytes_held; }
void hashbag_limit_memory(size_t bytes) { hashbag::emulator::limit_memory(bytes); }

cudaStream_t hashbag_begin_capture() {
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
  cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal);
  return stream;
}

cudaGraph_t hashbag_end_capture(cudaStream_t stream) {
  cudaGraph_t graph = nullptr;
  cudaStreamEndCapture(stream, &graph);
  return graph;
}

void hashbag_replay(cudaGraph_t graph) { cudaGraphLaunch(graph, nullptr); }
}
#pragma GCC visibility pop
