// The kernels that plan a step: they group its occurrences by id, and give the new ids rows.
//
// Which thread wins a race decides only which slot and which row an id gets. The order of the entries and of
// each one's shares, and so every value, is fixed by the batches.
#include "hashbag/cuda/kernels/index.h"

namespace hashbag::cuda {
namespace {

/// `cancelled` holds the greatest of its causes: this one, or two for each table from kFirstTable on.
constexpr uint32_t kUnsoundBatch = 1, kFirstTable = 2;

__global__ void __launch_bounds__(kBlock)
    list_kernel(PlanView plan, uint32_t first, BatchView batch, const Source* sources) {
  const size_t thread = thread_number();
  const bool sound = *batch.sound != 0;
  if (thread == 0 && !sound) *plan.cancelled = kUnsoundBatch;
  if (thread >= batch.id_count) return;
  const auto i = static_cast<uint32_t>(thread);
  uint32_t key = 0, bag = 0, length = 1;
  if (sound) {
    key = key_at(batch, i);
    const uint32_t* const offsets = batch.offsets + size_t{key} * batch.samples;
    bag = batch.pooled ? last_at_most(offsets, 1, batch.samples, i) : batch.by_position ? i : i - offsets[0];
    if (batch.pooled) length = offsets[bag + 1] - offsets[bag];
  }
  for (size_t layer = 0; layer < batch.layers; ++layer) {
    const size_t to = first + layer * batch.id_count + i;
    const Source& source = sources[layer * batch.keys + key];
    if (!sound || source.table == kNoTable) {
      plan.subjects[to] = {0, kNoRow, kNoTable, 0};
      continue;
    }
    const float share = source.mean ? source.scale / static_cast<float>(length) : source.scale;
    plan.subjects[to] = {key_of(plan.tables[source.table], batch.ids[i]), kNoRow, source.table, 0};
    plan.shares[to] = {source.gradient + bag * source.stride,
                       batch.weights != nullptr ? batch.weights[i] * share : share};
  }
}

/// Each distinct subject claims a slot, and leaves there the complement of its first occurrence.
__global__ void __launch_bounds__(kBlock) claim_kernel(PlanView plan) {
  const size_t i = thread_number();
  if (i >= plan.occurrences) return;
  const Entry own = plan.subjects[i];
  if (own.target == kNoTable) return;
  const uint32_t claim = ~static_cast<uint32_t>(i);
  const uint64_t slots = uint64_t{2} * plan.occurrences;
  uint64_t s = home(own.id, plan.salt + kGolden * own.target, slots);
  for (;; s = after(s, slots)) {
    // A stale value does no harm, since a slot never changes its subject. It spares a hot id most atomics.
    uint32_t held = plan.claims[s];
    if (held == 0) held = atomicCAS(&plan.claims[s], 0U, claim);
    if (held == 0) break;
    const Entry other = plan.subjects[~held];
    if (other.id != own.id || other.target != own.target) continue;
    if (claim > held) atomicMax(&plan.claims[s], claim);
    break;
  }
  plan.leaders[i] = static_cast<uint32_t>(s);
}

/// Occurrences without a gradient sort last.
__global__ void __launch_bounds__(kBlock) label_kernel(PlanView plan) {
  const size_t i = thread_number();
  if (i == plan.occurrences) plan.ranks[i] = 0;
  if (i >= plan.occurrences) return;
  const uint32_t leader =
      plan.subjects[i].target == kNoTable ? plan.occurrences : ~plan.claims[plan.leaders[i]];
  plan.leaders[i] = leader;
  plan.numbers[i] = static_cast<uint32_t>(i);
  plan.ranks[i] = leader == i ? 1 : 0;
}

/// Counts a new id of `table` for each lane that gives one, with one atomic for each table of the warp.
HASHBAG_DEVICE uint32_t count_new(uint32_t* added, uint32_t table) {
  const uint32_t peers = __match_any_sync(kAllLanes, table);
  if (table == kNoTable) return 0;
  const auto rank = static_cast<uint32_t>(__popc(peers & ((1U << threadIdx.x % kWarp) - 1)));
  const uint32_t first = rank == 0 ? atomicAdd(&added[table], static_cast<uint32_t>(__popc(peers))) : 0;
  return __shfl_sync(peers, first, __ffs(static_cast<int>(peers)) - 1) + rank;
}

__global__ void __launch_bounds__(kBlock) entries_kernel(PlanView plan) {
  const size_t p = thread_number();
  const uint32_t none = plan.occurrences;
  const uint32_t leader = p < none ? plan.sorted_leaders[p] : none;
  Entry entry{0, kNoRow, kNoTable, 0};
  if (leader != none) {
    const uint32_t number = plan.sorted_numbers[p];
    plan.sorted_shares[p] = plan.shares[number];
    if (number == leader) {
      entry = plan.subjects[number];
      entry.row = find(plan.tables[entry.target], entry.id);
      entry.is_new = entry.row == kNoRow ? 1 : 0;
    }
  } else if (p <= none && (p == 0 || plan.sorted_leaders[p - 1] != none)) {
    plan.starts[plan.ranks[none]] = static_cast<uint32_t>(p);
  }
  const uint32_t rank = count_new(plan.added, entry.is_new ? entry.target : kNoTable);
  if (entry.target == kNoTable) return;
  if (entry.is_new) entry.row = rank;
  plan.entries[plan.ranks[leader]] = entry;
  plan.starts[plan.ranks[leader]] = static_cast<uint32_t>(p);
}

__global__ void __launch_bounds__(kBlock) check_kernel(PlanView plan, Commit step) {
  const size_t t = thread_number();
  if (t >= step.tables || plan.added[t] == 0) return;
  const uint64_t added = uint64_t{step.tallies[t].added} + plan.added[t];
  const bool full = added > plan.tables[t].allowed;
  if (full || added > plan.tables[t].room)
    atomicMax(plan.cancelled, kFirstTable + 2 * static_cast<uint32_t>(t) + (full ? 1 : 0));
}

__global__ void __launch_bounds__(kBlock) commit_kernel(PlanView plan, Commit step) {
  const size_t t = thread_number();
  if (const uint32_t cause = *plan.cancelled; cause != 0) {
    if (t != 0) return;
    plan.ranks[plan.occurrences] = 0;
    if (cause >= kFirstTable)
      report(step.fault,
             {cause % 2 == 1 ? Fault::kFull : Fault::kNoRoom, 0, (cause - kFirstTable) / 2, 0, 0});
    return;
  }
  if (t >= step.tables || step.orders[t].state == nullptr) return;
  Order order = step.orders[t];
  if (step.counts_steps) order.settings.step = order.state->step + 1;
  order.state->step = order.settings.step;
  const TableView& table = plan.tables[t];
  step.targets[t] = {table.weights, order.state->matrix,
                     coefficients(step.algorithm, order.settings, table.initial.table_key, order.clipped),
                     table.initial};
  ++step.tallies[t].steps;
  if (plan.added[t] > 0) step.added_so_far[t] = step.tallies[t].added += plan.added[t];
}

__global__ void __launch_bounds__(kBlock) place_kernel(PlanView plan, const Tally* tallies) {
  const size_t e = thread_number();
  if (e >= plan.ranks[plan.occurrences]) return;
  const Entry entry = plan.entries[e];
  const TableView& table = plan.tables[entry.target];
  Row row = entry.row;
  if (entry.is_new) {
    const uint32_t rank = tallies[entry.target].added - plan.added[entry.target] + entry.row;
    row = rank < table.free_count ? table.free[table.free_count - 1 - rank]
                                  : table.first_unused + (rank - table.free_count);
    plan.entries[e].row = row;
    table.new_ids[rank] = entry.id;
    insert(table, entry.id, row);
  }
  const uint32_t bit = 1U << row % 32;
  if ((table.changed[row / 32] & bit) == 0) atomicOr(&table.changed[row / 32], bit);
}

}  // namespace

void list_occurrences(cudaStream_t stream, const PlanView& plan, uint32_t first, BatchView batch,
                      const Source* sources) {
  launch(stream, blocks_for(size_t{batch.id_count} + 1), list_kernel, plan, first, batch, sources);
}

void elect_leaders(cudaStream_t stream, const PlanView& plan) {
  launch(stream, blocks_for(plan.occurrences), claim_kernel, plan);
  launch(stream, blocks_for(size_t{plan.occurrences} + 1), label_kernel, plan);
}

void make_entries(cudaStream_t stream, const PlanView& plan) {
  launch(stream, blocks_for(size_t{plan.occurrences} + 1), entries_kernel, plan);
}

void commit(cudaStream_t stream, const PlanView& plan, const Commit& step) {
  launch(stream, blocks_for(step.tables), check_kernel, plan, step);
  launch(stream, blocks_for(step.tables), commit_kernel, plan, step);
  launch(stream, blocks_for(plan.occurrences), place_kernel, plan, step.tallies);
}

}  // namespace hashbag::cuda
