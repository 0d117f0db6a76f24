// The kernels that check a batch and find its rows.
#include "hashbag/cuda/kernels/index.h"

namespace hashbag::cuda {
namespace {

__global__ void __launch_bounds__(kBlock) lengths_kernel(Lengths given, uint32_t bags, uint32_t* lengths) {
  const size_t bag = thread_number();
  if (bag == bags) lengths[bag] = 0;
  if (bag >= bags) return;
  const auto at = [&](size_t i) {
    return static_cast<uint64_t>(given.are_wide ? static_cast<const int64_t*>(given.values)[i]
                                                : static_cast<const int32_t*>(given.values)[i]);
  };
  const uint64_t length = given.are_offsets ? at(bag + 1) - at(bag) : at(bag);
  const bool sound = length <= kMaxBatch && !(given.are_offsets && bag == 0 && at(0) != 0);
  lengths[bag] = sound ? static_cast<uint32_t>(length) : UINT32_MAX;
}

HASHBAG_DEVICE Fault check(const BatchView& batch, const Description& d) {
  const uint32_t bags = batch.keys * batch.samples, total = batch.offsets[bags];
  if (total == UINT32_MAX) {
    const uint32_t bag = last_at_most(batch.offsets, 1, bags, UINT32_MAX - 1);
    return {d.from_offsets ? Fault::kOffset : Fault::kLength, d.key_list, bag / batch.samples,
            bag % batch.samples, 0};
  }
  if (total != batch.id_count) return {Fault::kTotal, d.key_list, 0, total, batch.id_count};
  for (uint32_t k = 0; d.key_starts != nullptr && k < batch.keys; ++k) {
    const uint32_t end = batch.offsets[size_t{k + 1} * batch.samples], begin = d.key_starts[k];
    if (end != d.key_starts[k + 1])
      return {Fault::kIdsOfKey, d.key_list, k, end - begin, d.key_starts[k + 1] - begin};
  }
  return {};
}

__global__ void __launch_bounds__(kBlock)
    describe_kernel(BatchView batch, const TableView* tables, Description d) {
  const size_t o = thread_number();
  if (o > 0 && o >= d.outputs) return;
  const Fault fault = check(batch, d);
  const bool sound = fault.kind == Fault::kNone;
  if (o == 0) *batch.sound = sound ? 1 : 0;
  if (o == 0 && !sound) report(d.fault, fault);
  if (o >= d.outputs) return;

  const Wire wire = d.wires[o];
  PoolTask& task = d.tasks[o];
  task.table = tables[wire.table].weights;
  task.initial = tables[wire.table].initial;
  const uint32_t* const offsets = batch.offsets + size_t{wire.key} * batch.samples;
  // The bags of an unsound batch are empty.
  task.bags = task.mean_over = {sound && batch.pooled ? offsets : nullptr, sound ? 1U : 0U};
  if (batch.by_position) {
    task.first_bag = sound ? offsets[0] : 0;
    task.end_bag = sound ? offsets[batch.samples] : batch.id_count;
  }
}

__global__ void __launch_bounds__(kBlock)
    find_kernel(BatchView batch, const TableView* tables, const uint32_t* readers, Row* rows, Id* kept_ids,
                float* kept_weights) {
  const size_t i = thread_number();
  if (i >= batch.id_count || *batch.sound == 0) return;
  const Id id = batch.ids[i];
  if (kept_ids != nullptr) kept_ids[i] = id;
  if (kept_weights != nullptr) kept_weights[i] = batch.weights[i];
  const uint32_t key = key_at(batch, static_cast<uint32_t>(i));
  for (size_t layer = 0; layer < batch.layers; ++layer) {
    const uint32_t t = readers[layer * batch.keys + key];
    if (t != kNoTable) rows[layer * batch.id_count + i] = find(tables[t], key_of(tables[t], id));
  }
}

__global__ void __launch_bounds__(kBlock) fill_kernel(TableView table, const Slot* from, size_t count) {
  const size_t i = thread_number();
  if (i < count && from[i].row != kNoRow) insert(table, from[i].id, from[i].row);
}

}  // namespace

void read_lengths(cudaStream_t stream, Lengths given, uint32_t bags, uint32_t* lengths) {
  launch(stream, blocks_for(size_t{bags} + 1), lengths_kernel, given, bags, lengths);
}

void describe(cudaStream_t stream, BatchView batch, const TableView* tables, Description description) {
  launch(stream, blocks_for(size_t{description.outputs} + 1), describe_kernel, batch, tables, description);
}

void find_rows(cudaStream_t stream, BatchView batch, const TableView* tables, const uint32_t* readers,
               Row* rows, Id* kept_ids, float* kept_weights) {
  launch(stream, blocks_for(batch.id_count), find_kernel, batch, tables, readers, rows, kept_ids,
         kept_weights);
}

void fill_index(cudaStream_t stream, const TableView& table, const Slot* from, size_t count) {
  launch(stream, blocks_for(count), fill_kernel, table, from, count);
}

}  // namespace hashbag::cuda
