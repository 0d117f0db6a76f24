#include "hashbag/cuda/device.h"

#include <algorithm>
#include <array>

#include "hashbag/core/errors.h"
#include "hashbag/cuda/gpu.h"
#include "hashbag/cuda/kernels.h"
#include "hashbag/cuda/norm.h"
#include "hashbag/cuda/status.h"
#include "hashbag/cuda/uploads.h"

namespace hashbag::cuda {
namespace {

bool on_device(const void* memory) {
  cudaPointerAttributes attributes{};
  must(cudaPointerGetAttributes(&attributes, memory));
  return attributes.type == cudaMemoryTypeDevice;
}

size_t row_bytes(const MatrixView& matrix) { return matrix.width * value_bytes(matrix.format); }

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal) : gpu(ordinal) {}

  std::shared_ptr<std::byte> allocate(size_t bytes, bool zeroed) override {
    return Call(gpu).allocate_bytes(bytes, zeroed);
  }

  void copy(void* to, const void* from, size_t bytes) override {
    const Call call(gpu);
    if (bytes == 0) return;
    if (!on_device(to)) return call.fetch(to, from, bytes);
    if (!on_device(from)) return call.send(to, from, bytes);
    call.copy(to, from, bytes);
  }

  void get(MatrixView from, std::span<const Row> rows, std::byte* values) override {
    const Call call(gpu);
    const size_t bytes = rows.size() * row_bytes(from);
    if (bytes == 0) return;
    const Bytes packed = call.allocate<std::byte>(bytes);
    gather_rows(call.stream(), from, call.upload(rows.data(), rows.size()).get(), rows.size(), packed.get());
    call.fetch(values, packed.get(), bytes);
  }

  void put(MatrixView to, std::span<const Row> rows, const std::byte* values) noexcept override {
    const size_t bytes = rows.size() * row_bytes(to);
    if (bytes == 0) return;
    or_fail_later([&](const Call& call) {
      scatter_rows(call.stream(), to, call.upload(rows.data(), rows.size()).get(), rows.size(),
                   call.upload(values, bytes).get());
    });
  }

  void pool(const BagRange& range, float* out, size_t stride) override {
    const Call call(gpu);
    if (range.first_bag == range.end_bag) return;
    cuda::pool(call.stream(), Uploads(call).add(range, out + range.first_bag * stride, stride));
  }

  void weight_gradients(const BagRange& range, const float* gradient, size_t stride, float* out) override {
    const Call call(gpu);
    const uint32_t first = range.bags.begin(range.first_bag), ids = range.bags.begin(range.end_bag) - first;
    if (ids == 0) return;
    Uploads uploads(call);
    const Buffer<float> sums = call.upload(out + first, ids);
    add_weight_gradients(call.stream(), uploads.add(range, nullptr, 0),
                         uploads.add_one(Flow{gradient + range.first_bag * stride, stride, sums.get()}));
    call.fetch(out + first, sums.get(), ids * sizeof(float));
  }

  bool pack(const float* from, size_t stride, uint32_t dim, size_t count, float* to) override {
    const Call call(gpu);
    if (count == 0) return true;
    Uploads uploads(call);
    const PoolTask task{.table = {nullptr, dim, Format::kFp32, dim}, .end_bag = static_cast<uint32_t>(count)};
    uint32_t spoiled = 0;
    const Buffer<uint32_t> flag = call.upload(&spoiled, 1);
    cuda::pack(call.stream(), {uploads.add_one(task), 1, task.end_bag, dim},
               uploads.add_one(Flow{from, stride, to, dim}), flag.get());
    call.fetch(&spoiled, flag.get(), sizeof(spoiled));
    return spoiled == 0;
  }

  void initialize(const InitialValues& initial, const Id* ids, const Row* rows, size_t count,
                  MatrixView table) noexcept override {
    if (count == 0) return;
    or_fail_later([&](const Call& call) {
      cuda::initialize(call.stream(), initial, call.upload(ids, count).get(), call.upload(rows, count).get(),
                       count, table);
    });
  }

  void update(const RowRange& range, Algorithm algorithm, const Coefficients& coefficients, MatrixView table,
              MatrixView state) noexcept override {
    if (range.count == 0) return;
    or_fail_later([&](const Call& call) {
      cuda::update(call.stream(), Uploads(call).add(range, {table, state, coefficients, {}}), algorithm);
    });
  }

  double squared_norm(const RowRange& range, float scale, bool with_absent) override {
    const Call call(gpu);
    if (range.count == 0) return 0;
    Target target{};
    target.table.width = range.dim;
    target.coefficients.gradient_scale = scale;
    return fetch_squared_norm(call, Uploads(call).add(range, target), with_absent);
  }

  Gpu gpu;

 private:
  template <typename Body>
  void or_fail_later(const Body& body) noexcept {
    try {
      body(Call(gpu));
    } catch (const std::exception& error) {
      gpu.fail(error.what());
    }
  }
};

/// Throws if the GPU cannot be used.
const std::shared_ptr<CudaDevice>& open(int ordinal) {
  static std::mutex mutex;
  static auto* const devices = new std::array<std::shared_ptr<CudaDevice>, Gpu::kMost>;
  int count = 0;
  must(cudaGetDeviceCount(&count));
  if (ordinal < 0 || ordinal >= std::min(count, Gpu::kMost))
    reject<std::runtime_error>("the machine has ", count, count == 1 ? " GPU" : " GPUs");
  const std::lock_guard lock(mutex);
  std::shared_ptr<CudaDevice>& device = (*devices)[static_cast<size_t>(ordinal)];
  if (!device) device = std::make_shared<CudaDevice>(ordinal);
  Pinned none;
  const Call call(device->gpu, &none);
  must(probe_kernels());
  return device;
}

}  // namespace

Gpu* Gpu::of(const Device* device) {
  auto* ours = dynamic_cast<CudaDevice*>(const_cast<Device*>(device));
  return ours != nullptr ? &ours->gpu : nullptr;
}

int device_count() noexcept {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess ? count : 0;
}

std::string why_unusable(int ordinal) {
  try {
    device(ordinal);
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

std::shared_ptr<Device> device(int ordinal) {
  try {
    return open(ordinal);
  } catch (const std::exception& error) {
    reject<std::runtime_error>("GPU ", ordinal, " cannot be used: ", error.what());
  }
}

}  // namespace hashbag::cuda
