// The kernels that go through bags: pooling, the gradients of per-id weights, and keeping gradients.
#include "hashbag/cuda/kernels.h"
#include "hashbag/cuda/kernels/quad.h"

namespace hashbag::cuda {
namespace {

/// Each task has as many blocks.
uint32_t blocks_each(const PoolTasks& all) {
  constexpr size_t kFewest = (kMostBlocks + 255) / 256;
  const size_t share = all.count == 0 ? 0 : kMostBlocks / all.count;
  return static_cast<uint32_t>(blocks_for(all.most_bags, all.widest, share < kFewest ? kFewest : share));
}

/// The values of the id at position `i`, whose row held `stored`.
HASHBAG_DEVICE Quad value_of(const PoolTask& task, Part part, uint32_t i, Row row, const Quad& stored) {
  if (row == kNoRow && task.reads_initial) return part.initial(task.initial, task.ids[i], task.table.format);
  return Part::widen(stored, task.table.format);
}

/// Streams through the ids of some consecutive bags, so that short bags too keep several loads in flight.
HASHBAG_DEVICE void pool_bags(const PoolTask& task, Part part, uint32_t bag, uint32_t end_bag) {
  const uint32_t end = task.bags.begin(end_bag);
  uint32_t bag_end = task.bags.begin(bag + 1);
  Quad sum{};
  const auto finish_bag = [&] {
    if (const uint32_t length = task.mean ? task.mean_over.length_of(bag) : 1; length > 1) {
      HASHBAG_UNROLL
      for (float& value : sum.at) value /= static_cast<float>(length);
    }
    part.store(task.out + (bag - task.origin) * task.stride, sum);
    sum = {};
    ++bag;
    bag_end = task.bags.begin(least(bag + 1, end_bag));
  };
  for (uint32_t i = task.bags.begin(bag); i < end; i += kInFlight) {
    Row rows[kInFlight];
    float weights[kInFlight];
    Quad stored[kInFlight];
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kInFlight; ++k) {
      const uint32_t at = least(i + k, end - 1);
      rows[k] = task.rows[at];
      weights[k] = task.weights != nullptr ? task.weights[at] : 1.0F;
    }
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kInFlight; ++k)
      stored[k] = part.load_stored(row_of(task.table, rows[k]), task.table.format);
    HASHBAG_UNROLL
    for (uint32_t k = 0; k < kInFlight; ++k) {
      if (i + k >= end) break;
      while (i + k == bag_end) finish_bag();
      sum.add(value_of(task, part, i + k, rows[k], stored[k]), weights[k]);
    }
  }
  while (bag < end_bag) finish_bag();
}

__global__ void __launch_bounds__(kBlock, 3) pool_kernel(const PoolTask* tasks, uint32_t blocks) {
  const PoolTask& task = tasks[blockIdx.x / blocks];
  const uint32_t dim = task.table.width, bags = task.end_bag - task.first_bag;
  const Group group(dim, blockIdx.x % blocks, blocks);
  const uint32_t ids = task.bags.begin(task.end_bag) - task.bags.begin(task.first_bag);
  const uint32_t run = ids / kInFlight < bags ? kInFlight : 1;
  for (uint32_t done = group.number * run; done < bags; done += group.count * run) {
    for (uint32_t column = group.first_column(); column < dim; column += group.column_step())
      pool_bags(task, {column, dim}, task.first_bag + done, task.first_bag + least(done + run, bags));
  }
}

__global__ void __launch_bounds__(kBlock)
    weight_gradients_kernel(const PoolTask* __restrict__ tasks, const Flow* flows, uint32_t blocks) {
  const PoolTask& task = tasks[blockIdx.x / blocks];
  const Flow flow = flows[blockIdx.x / blocks];
  if (flow.from == nullptr) return;
  const uint32_t dim = task.table.width;
  const Group group(dim, blockIdx.x % blocks, blocks);
  for (uint32_t bag = task.first_bag + group.number; bag < task.end_bag; bag += group.count) {
    const float* gradient = flow.from + (bag - task.origin) * flow.from_stride;
    const float divisor = task.mean ? static_cast<float>(task.mean_over.length_of(bag)) : 1.0F;
    for (uint32_t i = task.bags.begin(bag), end = task.bags.begin(bag + 1); i < end; ++i) {
      const Row row = task.rows[i];
      float dot = 0;
      for (uint32_t column = group.first_column(); column < dim; column += group.column_step()) {
        const Part part(column, dim);
        const Quad stored = part.load_stored(row_of(task.table, row), task.table.format);
        dot += part.load(gradient).dot(value_of(task, part, i, row, stored));
      }
      dot = group.sum(dot);
      if (group.lane == 0) flow.to[i] += dot / divisor;
    }
  }
}

__global__ void __launch_bounds__(kBlock)
    pack_kernel(const PoolTask* __restrict__ tasks, const Flow* flows, uint32_t blocks, uint32_t* spoiled) {
  const PoolTask& task = tasks[blockIdx.x / blocks];
  const Flow flow = flows[blockIdx.x / blocks];
  if (flow.from == nullptr) return;
  const uint32_t dim = task.table.width, end = task.end_bag - task.origin;
  const Group group(dim, blockIdx.x % blocks, blocks);
  Quad zeros{};  // unless a value is not finite
  for (uint32_t v = task.first_bag - task.origin + group.number; v < end; v += group.count) {
    for (uint32_t column = group.first_column(); column < dim; column += group.column_step()) {
      const Part part(column, dim);
      const Quad values = part.load(flow.from + v * flow.from_stride);
      if (flow.to != nullptr) part.store(flow.to + v * flow.to_stride, values);
      zeros.add(values, 0.0F);
    }
  }
  if (spoiled != nullptr && zeros.dot(zeros) != 0.0F) *spoiled = 1;
}

}  // namespace

cudaError_t probe_kernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, pool_kernel);
}

void pool(cudaStream_t stream, PoolTasks tasks) {
  const uint32_t blocks = blocks_each(tasks);
  launch(stream, size_t{blocks} * tasks.count, pool_kernel, tasks.tasks, blocks);
}

void add_weight_gradients(cudaStream_t stream, PoolTasks tasks, const Flow* flows) {
  const uint32_t blocks = blocks_each(tasks);
  launch(stream, size_t{blocks} * tasks.count, weight_gradients_kernel, tasks.tasks, flows, blocks);
}

void pack(cudaStream_t stream, PoolTasks tasks, const Flow* flows, uint32_t* spoiled) {
  const uint32_t blocks = blocks_each(tasks);
  launch(stream, size_t{blocks} * tasks.count, pack_kernel, tasks.tasks, flows, blocks, spoiled);
}

}  // namespace hashbag::cuda
