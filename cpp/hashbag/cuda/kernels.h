// The kernels that read and write rows, which host-directed and resident tables share. All pointers are to
// device memory, and each function only queues work.
#pragma once

#include <cuda_runtime.h>

#include "hashbag/cpu/kernels.h"

namespace hashbag::cuda {

/// Whether the current device can run this build's code.
cudaError_t probe_kernels();

/// Some bags of one feature, with their rows found. See BagRange.
struct PoolTask {
  MatrixView table{};
  Bags bags{};
  uint32_t first_bag = 0;
  uint32_t end_bag = 0;
  uint32_t origin = 0;  ///< The bag whose vector comes first, in `out` and in gradients.
  bool mean = false;
  bool reads_initial = false;
  Bags mean_over{};
  InitialValues initial{};
  const Id* ids = nullptr;
  const Row* rows = nullptr;
  const float* weights = nullptr;
  float* out = nullptr;
  size_t stride = 0;
};

struct PoolTasks {
  const PoolTask* tasks;
  uint32_t count;
  // Bounds over all tasks, which only size the grid.
  uint32_t most_bags;
  uint32_t widest;
};

/// A task's gradient, and where a kernel writes what it makes of it. Tasks with no `from` are skipped.
struct Flow {
  const float* from = nullptr;
  size_t from_stride = 0;
  float* to = nullptr;
  size_t to_stride = 0;
};

void pool(cudaStream_t stream, PoolTasks tasks);
/// Adds to `to`, by position, the gradient of each id's weight. No two tasks may share a position.
void add_weight_gradients(cudaStream_t stream, PoolTasks tasks, const Flow* flows);
/// Copies the gradients that have a `to`. Sets `spoiled`, if given, when a value is not finite.
void pack(cudaStream_t stream, PoolTasks tasks, const Flow* flows, uint32_t* spoiled);

/// Each copies between `rows` of a matrix and `packed`, where they have no gaps. Null stands for zeros.
void gather_rows(cudaStream_t stream, MatrixView from, const Row* rows, size_t count, std::byte* packed);
void scatter_rows(cudaStream_t stream, MatrixView to, const Row* rows, size_t count, const std::byte* packed);
void initialize(cudaStream_t stream, InitialValues initial, const Id* ids, const Row* rows, size_t count,
                MatrixView table);

/// A Term that takes one load.
struct alignas(16) Share {
  const float* gradient;
  float weight;
};

/// A distinct id of a step.
struct alignas(16) Entry {
  Id id;
  Row row;
  uint32_t target : 31;
  uint32_t is_new : 1;  ///< Its row holds no value yet, and its state is zeros.
};

/// What a step does to one table.
struct Target {
  MatrixView table;
  MatrixView state;
  Coefficients coefficients;
  InitialValues initial;
};

/// Distinct ids of any tables, each with the shares that add up to its gradient. See RowRange.
struct Sums {
  const uint32_t* count;
  const Entry* entries;
  const uint32_t* starts;
  const Share* shares;
  const Target* targets;
  uint32_t most_entries;
  uint32_t most_shares;
  uint32_t widest;
  float* partials = nullptr;  ///< Room for `partial_floats`.
};

size_t partial_floats(const Sums& sums);
/// Skips kNoRow.
void update(cudaStream_t stream, const Sums& sums, Algorithm algorithm);

/// Writes `norm_parts` numbers that add up to the squared norm.
size_t norm_parts(const Sums& sums);
void squared_norm(cudaStream_t stream, const Sums& sums, bool with_absent, double* parts);

}  // namespace hashbag::cuda
