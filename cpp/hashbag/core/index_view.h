// The layout of the index from ids to rows, and the non-owning view of it that kernels take.
//
// A directory, indexed by the top of an id's hash, names a segment of buckets. Within the segment the id
// lies in its home bucket or, if that was full, in one of the next.
#pragma once

#include "hashbag/core/hash.h"
#include "hashbag/core/types.h"

namespace hashbag {

/// One cache line. Used slots come first; a free slot holds id 0 and kNoRow.
struct alignas(64) Bucket {
  static constexpr uint32_t kSlots = 5;

  Id ids[kSlots];
  Row rows[kSlots];
  uint16_t used;
  uint16_t passed;  ///< Ids that went on to a later bucket. A search ends where this is zero.

  HASHBAG_SHARED Row find(Id id) const {
    Row row = kNoRow;
    for (uint32_t slot = 0; slot < kSlots; ++slot) row |= rows[slot] & -static_cast<Row>(ids[slot] == id);
    return row;
  }
};
static_assert(sizeof(Bucket) == 64);

struct IndexView {
  const Bucket* buckets;
  const uint32_t* directory;  ///< The first bucket of each entry's segment.
  uint64_t salt;              ///< Random, so that no set of ids can be chosen to collide.
  uint32_t depth;             ///< The directory has 2^depth entries.
  uint32_t mask;              ///< Buckets in a segment, less one.

  HASHBAG_SHARED uint64_t hash(Id id) const {
    const uint64_t x = (static_cast<uint64_t>(id) ^ salt) * kGolden;
    return (x ^ (x >> 32)) * 0xBF58476D1CE4E5B9;
  }

  /// Ids are spread unevenly on purpose, twice as densely at one end of the directory as at the other.
  /// Segments then fill and split one after another, not all at once, and the mean load stays level.
  HASHBAG_SHARED uint32_t entry(uint64_t hashed) const {
    const uint64_t top = hashed >> 32;
    return static_cast<uint32_t>((top - ((top * top) >> 34)) >> (32 - depth));
  }

  HASHBAG_SHARED uint32_t home(Id id) const {
    const uint64_t hashed = hash(id);
    return directory[entry(hashed)] + (static_cast<uint32_t>(hashed >> 20) & mask);
  }

  HASHBAG_SHARED uint32_t next(uint32_t bucket) const { return (bucket & ~mask) | ((bucket + 1) & mask); }

  /// Searches from `bucket` onwards, and leaves it where the search ended.
  HASHBAG_SHARED Row search(Id id, uint32_t& bucket) const {
    // Bounded, since after many erasures every bucket of a segment may have been passed.
    for (uint32_t step = 0; step <= mask; ++step, bucket = next(bucket)) {
      const Row row = buckets[bucket].find(id);
      if (row != kNoRow || buckets[bucket].passed == 0) return row;
    }
    return kNoRow;
  }
};

}  // namespace hashbag
