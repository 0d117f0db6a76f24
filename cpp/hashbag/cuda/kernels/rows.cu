// The kernels that copy or set whole rows.
#include "hashbag/cuda/kernels.h"
#include "hashbag/cuda/kernels/quad.h"

namespace hashbag::cuda {
namespace {

/// Copies as many bytes as a Unit has at a time. The side without `rows` is packed; null `from` is zeros.
template <typename Unit>
__global__ void __launch_bounds__(kBlock)
    copy_kernel(Unit* to, const Row* to_rows, const Unit* from, const Row* from_rows, size_t count,
                uint32_t units, size_t pitch) {
  const Group group(units * kQuad);
  for (size_t i = group.number; i < count; i += group.count) {
    const size_t target = to_rows != nullptr ? to_rows[i] * pitch : i * units;
    const size_t source = from_rows != nullptr ? from_rows[i] * pitch : i * units;
    for (uint32_t u = group.lane; u < units; u += group.lanes)
      to[target + u] = from != nullptr ? from[source + u] : Unit{};
  }
}

void copy_rows(cudaStream_t stream, const MatrixView& shape, void* to, const Row* to_rows, const void* from,
               const Row* from_rows, size_t count) {
  const size_t bytes = shape.width * value_bytes(shape.format),
               pitch = shape.pitch * value_bytes(shape.format);
  const auto copy = [&]<typename Unit>(Unit* typed) {
    const auto units = static_cast<uint32_t>(bytes / sizeof(Unit));
    launch(stream, blocks_for(count, units * kQuad), copy_kernel<Unit>, typed, to_rows,
           static_cast<const Unit*>(from), from_rows, count, units, pitch / sizeof(Unit));
  };
  const size_t bits = bytes | pitch | reinterpret_cast<uintptr_t>(to) | reinterpret_cast<uintptr_t>(from);
  if (bits % sizeof(uint4) == 0) return copy(static_cast<uint4*>(to));
  copy(static_cast<uint16_t*>(to));
}

__global__ void __launch_bounds__(kBlock)
    initialize_kernel(InitialValues initial, const Id* ids, const Row* rows, size_t count, MatrixView table) {
  const Group group(table.width);
  for (size_t i = group.number; i < count; i += group.count) {
    for (uint32_t column = group.first_column(); column < table.width; column += group.column_step()) {
      const Part part(column, table.width);
      part.store_nearest(row_of(table, rows[i]), table.format, part.initial(initial, ids[i], Format::kFp32));
    }
  }
}

}  // namespace

void gather_rows(cudaStream_t stream, MatrixView from, const Row* rows, size_t count, std::byte* packed) {
  copy_rows(stream, from, packed, nullptr, from.data, rows, count);
}

void scatter_rows(cudaStream_t stream, MatrixView to, const Row* rows, size_t count,
                  const std::byte* packed) {
  copy_rows(stream, to, to.data, rows, packed, nullptr, count);
}

void initialize(cudaStream_t stream, InitialValues initial, const Id* ids, const Row* rows, size_t count,
                MatrixView table) {
  launch(stream, blocks_for(count, table.width), initialize_kernel, initial, ids, rows, count, table);
}

}  // namespace hashbag::cuda
