// An accelerator's memory and kernels, as the store directs them: the host finds rows and plans steps, and
// the device holds the rows and does the arithmetic.
//
// Work is queued in order on the calling thread's stream, and threads that use one store need one stream.
// Ids, rows, offsets, per-id weights and terms are in host memory, which the caller may reuse when a call
// returns. Matrices, pooled vectors and gradients are in device memory. A noexcept call that fails makes
// every later call that may throw do so.
#pragma once

#include <memory>
#include <span>

#include "hashbag/cpu/kernels.h"

namespace hashbag {

class Device {
 public:
  Device() = default;
  Device(const Device&) = delete;
  virtual ~Device() = default;

  /// Aligned to 64 bytes, and freed after the work that is queued by then. Throws std::bad_alloc.
  virtual std::shared_ptr<std::byte> allocate(size_t bytes, bool zeroed) = 0;

  /// Either side may be in host memory, which is done with on return.
  virtual void copy(void* to, const void* from, size_t bytes) = 0;

  /// Copies rows as they are stored to host memory, with no gaps.
  virtual void get(MatrixView from, std::span<const Row> rows, std::byte* values) = 0;
  /// The reverse, for distinct rows. Null `values` stand for zeros.
  virtual void put(MatrixView to, std::span<const Row> rows, const std::byte* values) noexcept = 0;

  // As in Kernels. Only `out` of `weight_gradients` is in host memory.

  virtual void pool(const BagRange& range, float* out, size_t stride) = 0;
  virtual void weight_gradients(const BagRange& range, const float* gradient, size_t stride, float* out) = 0;
  virtual bool pack(const float* from, size_t stride, uint32_t dim, size_t count, float* to) = 0;
  virtual void initialize(const InitialValues& initial, const Id* ids, const Row* rows, size_t count,
                          MatrixView table) noexcept = 0;
  virtual void update(const RowRange& range, Algorithm algorithm, const Coefficients& coefficients,
                      MatrixView table, MatrixView state) noexcept = 0;
  virtual double squared_norm(const RowRange& range, float scale, bool with_absent) = 0;
};

inline std::shared_ptr<const float> upload(Device& device, const float* values, size_t count) {
  const std::shared_ptr<std::byte> block = device.allocate(count * sizeof(float), false);
  device.copy(block.get(), values, count * sizeof(float));
  return {block, reinterpret_cast<const float*>(block.get())};
}

}  // namespace hashbag
