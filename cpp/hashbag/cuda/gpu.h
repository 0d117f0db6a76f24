// One GPU's memory pools and queue, and the scope within which the back end uses them.
#pragma once

#include <cuda_runtime.h>

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "hashbag/cuda/staging.h"
#include "hashbag/store/device.h"

namespace hashbag::cuda {

using Bytes = std::shared_ptr<std::byte>;
/// An array in device memory.
template <typename T>
using Buffer = std::shared_ptr<T>;
/// What captured graphs refer to.
using Pinned = std::vector<std::shared_ptr<const void>>;

class Call;

/// Never destroyed, since its memory may be freed while the process ends.
class Gpu {
 public:
  static constexpr int kMost = 64;

  explicit Gpu(int ordinal) : ordinal_(ordinal) {}

  /// The GPU of a Device, or null if that is of another kind.
  static Gpu* of(const Device* device);

  /// Makes every later Call throw.
  void fail(const char* why) noexcept;

 private:
  friend class Call;

  void open();
  void release(void* memory) noexcept;

  int ordinal_;
  std::recursive_mutex mutex_;
  const Call* outermost_ = nullptr;
  bool opened_ = false;
  char failure_[256] = {};
  cudaMemPool_t lasting_{}, scratch_{};
  /// For what must happen once and at once while the caller's stream is being captured.
  cudaStream_t aside_{};
  /// The end of the latest call's work, and its stream.
  cudaEvent_t done_{};
  cudaStream_t latest_{};
  Staging staging_;
};

/// While it lives, the thread has the GPU to itself and as its current device. A nested call costs little,
/// and has the outer one's stream.
class Call {
 public:
  /// Only a call with `pinned` may be captured. It leaves there all that it allocates during a capture.
  explicit Call(Gpu& gpu, Pinned* pinned = nullptr);
  Call(const Call&) = delete;
  ~Call();

  cudaStream_t stream() const { return stream_; }
  bool capturing() const { return capturing_; }
  /// Throws during a capture, which `what` cannot be part of.
  void refuse_capture(const char* what) const;

  /// Memory that is `zeroed` is taken to be long-lived, and goes back to the driver when it is freed. Other
  /// memory is kept for reuse.
  Bytes allocate_bytes(size_t bytes, bool zeroed) const;
  template <typename T>
  Buffer<T> allocate(size_t count, bool zeroed = false) const {
    return std::reinterpret_pointer_cast<T>(allocate_bytes(count * sizeof(T), zeroed));
  }

  /// From host memory, which is done with on return. It is never part of a graph: it happens at the capture.
  void send(void* to, const void* from, size_t bytes) const;
  template <typename T>
  Buffer<T> upload(const T* from, size_t count) const {
    if (from == nullptr) return nullptr;
    Buffer<T> to = allocate<T>(count);
    send(to.get(), from, count * sizeof(T));
    return to;
  }
  template <typename T>
  Buffer<T> upload(const std::vector<T>& from) const {
    return upload(from.data(), from.size());
  }

  /// To host memory. Waits.
  void fetch(void* to, const void* from, size_t bytes) const;
  template <typename T>
  std::vector<T> download(const T* from, size_t count) const {
    std::vector<T> to(count);
    fetch(to.data(), from, count * sizeof(T));
    return to;
  }

  /// Within device memory.
  void copy(void* to, const void* from, size_t bytes) const;
  void clear(void* memory, size_t bytes) const;
  void wait() const;

 private:
  friend class Gpu;

  struct Unchecked {};
  /// Sets the thread's device and capture mode, and puts them back.
  struct Current {
    explicit Current(int ordinal);
    Current(const Current&) = delete;
    ~Current();

    int before = -1;
    cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  };

  Call(Gpu& gpu, Unchecked /*tag*/);
  /// Runs `queue(stream)` outside any capture.
  template <typename Queue>
  void uncaptured(const Queue& queue) const;

  Gpu& gpu_;
  std::lock_guard<std::recursive_mutex> lock_;
  std::optional<Current> current_;  ///< The outermost call's.
  cudaStream_t stream_;
  bool capturing_ = false;
  Pinned* pinned_ = nullptr;
};

}  // namespace hashbag::cuda
