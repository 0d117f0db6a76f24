// Where a frozen table keeps the row of an id, and in what form. Serving files depend on all of it, so it
// must never change.
#pragma once

#include "hashbag/core/hash.h"
#include "hashbag/core/types.h"

namespace hashbag {

enum class Encoding : uint8_t { kFp32, kFp16, kInt8, kInt4 };

/// Begins a quantised row. Signed codes follow, and a value is `scale * code + bias`.
struct Scaling {
  float scale;
  float bias;
};

HASHBAG_SHARED constexpr size_t row_bytes(Encoding encoding, size_t dim) {
  switch (encoding) {
    case Encoding::kFp32:
      return 4 * dim;
    case Encoding::kFp16:
      return 2 * dim;
    case Encoding::kInt8:
      return sizeof(Scaling) + dim;
    default:
      return sizeof(Scaling) + (dim + 1) / 2;
  }
}

/// The room that a writer gives a record. It stays within one cache line if that takes at most a third more.
HASHBAG_SHARED constexpr size_t stride_of(size_t record) {
  const size_t within_line = record <= 16 ? 16 : record <= 32 ? 32 : 64;
  return record <= 64 && 3 * within_line <= 4 * record ? within_line : (record + 3) / 4 * 4;
}

/// Gives each id of a set a slot of its own, after Groot Koerkamp's PtrHash. An id's hash picks a part and
/// one of the part's buckets. The bucket's pilot, one byte, steers its few ids to slots within the part.
/// Any other id, and any pilot, also gives a slot that exists.
struct PerfectHash {
  uint64_t seed = 0;
  uint32_t parts = 0;
  uint32_t buckets = 0;  ///< In each part.
  uint32_t slots = 0;    ///< In each part.

  HASHBAG_SHARED uint64_t all_buckets() const { return uint64_t{parts} * buckets; }
  HASHBAG_SHARED uint64_t all_slots() const { return uint64_t{parts} * slots; }

  /// A bijection, and cheaper than mix64: only its high bits need to be good.
  HASHBAG_SHARED uint64_t of(Id id) const {
    const uint64_t product = (static_cast<uint64_t>(id) ^ seed) * kGolden;
    return (product ^ (product >> 32)) * kGolden;
  }
  HASHBAG_SHARED uint64_t part(uint64_t hash) const { return scaled(hash, parts); }
  HASHBAG_SHARED uint64_t bucket(uint64_t hash) const { return scaled(hash, all_buckets()); }
  HASHBAG_SHARED uint64_t slot_in_part(uint64_t hash, uint8_t pilot) const {
    return scaled((hash ^ (pilot * kGolden)) * kGolden, slots);
  }
  HASHBAG_SHARED uint64_t slot(uint64_t hash, uint8_t pilot) const {
    return part(hash) * slots + slot_in_part(hash, pilot);
  }

 private:
  static HASHBAG_SHARED uint64_t scaled(uint64_t fraction, uint64_t count) {
    return static_cast<uint64_t>((static_cast<__uint128_t>(fraction) * count) >> 64);
  }
};

/// A frozen table in memory. Each slot has a record: the id, then its row. A hash_size table has no parts,
/// and its records are bare rows.
struct FrozenRows {
  /// So many readable bytes follow the last record, so that a row's last vector can be loaded whole.
  static constexpr size_t kSlack = 64;

  PerfectHash hash;
  const uint8_t* pilots = nullptr;
  const std::byte* records = nullptr;
  uint64_t rows = 0;
  uint32_t stride = 0;  ///< From one record to the next, in bytes.
  uint32_t dim = 0;
  Encoding encoding = Encoding::kFp32;

  HASHBAG_SHARED bool keyed() const { return hash.parts > 0; }
  HASHBAG_SHARED uint64_t slots() const { return keyed() ? hash.all_slots() : rows; }
  HASHBAG_SHARED size_t key_bytes() const { return keyed() ? sizeof(Id) : 0; }
  HASHBAG_SHARED size_t record_bytes() const { return key_bytes() + row_bytes(encoding, dim); }
  HASHBAG_SHARED uint64_t slot_of(Id id) const {
    if (!keyed()) return static_cast<uint64_t>(fold(id, static_cast<int64_t>(rows)));
    const uint64_t mixed = hash.of(id);
    return hash.slot(mixed, pilots[hash.bucket(mixed)]);
  }
};

/// Some consecutive bags of one feature, to be read from a frozen table.
struct FrozenBags {
  Bags bags;
  uint32_t first_bag;
  uint32_t end_bag;
  bool mean;
  const Id* ids;
  const float* weights;  ///< May be null.
};

}  // namespace hashbag
