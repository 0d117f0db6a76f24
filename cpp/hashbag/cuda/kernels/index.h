// What the kernels of resident tables share: the index, and the report of an error.
#pragma once

#include "hashbag/cuda/kernels/threads.h"
#include "hashbag/cuda/resident_kernels.h"

namespace hashbag::cuda {

/// Where a search among `count` slots begins. There may be up to 2^33.
HASHBAG_DEVICE uint64_t home(Id id, uint64_t salt, uint64_t count) {
  return ((mix64(static_cast<uint64_t>(id) ^ salt) >> 33) * count) >> 31;
}
HASHBAG_DEVICE uint64_t after(uint64_t slot, uint64_t count) { return slot + 1 == count ? 0 : slot + 1; }

HASHBAG_DEVICE Id key_of(const TableView& table, Id id) {
  return table.hash_size != 0 ? fold(id, table.hash_size) : id;
}

HASHBAG_DEVICE Row find(const TableView& table, Id key) {
  if (table.hash_size != 0) return static_cast<Row>(key) + 1;
  for (uint64_t s = home(key, table.salt, table.slot_count);; s = after(s, table.slot_count)) {
    const Slot slot = table.slots[s];
    if (slot.row == kNoRow || slot.id == key) return slot.row;
  }
}

/// For an id that is absent and that no other thread inserts. No kernel both inserts and finds.
HASHBAG_DEVICE void insert(const TableView& table, Id id, Row row) {
  uint64_t s = home(id, table.salt, table.slot_count);
  while (atomicCAS(&table.slots[s].row, kNoRow, row) != kNoRow) s = after(s, table.slot_count);
  table.slots[s].id = id;
}

/// The key that holds a position of a sound batch.
HASHBAG_DEVICE uint32_t key_at(const BatchView& batch, uint32_t position) {
  return last_at_most(batch.offsets, batch.samples, batch.keys, position);
}

/// For one thread of a kernel. An earlier fault that the host has not seen stays.
HASHBAG_DEVICE void report(Fault* to, const Fault& fault) {
  volatile Fault* const shared = to;
  if (shared->kind != Fault::kNone) return;
  shared->key_list = fault.key_list;
  shared->subject = fault.subject;
  shared->found = fault.found;
  shared->expected = fault.expected;
  __threadfence_system();
  shared->kind = fault.kind;
}

}  // namespace hashbag::cuda
