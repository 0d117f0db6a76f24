// Which rank owns an id of a table.
#pragma once

#include "hashbag/core/hash.h"
#include "hashbag/core/types.h"

namespace hashbag {

/// A table's owners are `count` consecutive ranks. Shards are numbered from 0.
struct Shards {
  uint32_t first_rank = 0;
  uint32_t count = 1;
  /// Otherwise the remainder of the id itself decides.
  bool mixed = true;

  /// Not below `count` if `rank` is no owner.
  HASHBAG_SHARED uint32_t of_rank(uint32_t rank) const { return rank - first_rank; }

  HASHBAG_SHARED uint32_t of_id(Id id) const {
    return mixed ? remainder(mix64(static_cast<uint64_t>(id))) : static_cast<uint32_t>(fold(id, count));
  }

  // A hash_size table has no index, so each run of `count` keys gives every shard one, at the run's place.
  // Mixing rotates the run.

  HASHBAG_SHARED uint64_t place_of(Id key) const { return static_cast<uint64_t>(key) / count; }
  HASHBAG_SHARED uint32_t of_key(Id key) const {
    return remainder(static_cast<uint64_t>(key) + rotation(place_of(key)));
  }
  HASHBAG_SHARED Id key_at(uint32_t shard, uint64_t place) const {
    return static_cast<Id>(place * count + remainder(uint64_t{shard} + count - rotation(place)));
  }

 private:
  HASHBAG_SHARED uint32_t rotation(uint64_t place) const { return mixed ? remainder(mix64(place)) : 0; }
  HASHBAG_SHARED uint32_t remainder(uint64_t x) const {
    return static_cast<uint32_t>((count & (count - 1)) == 0 ? x & (count - 1) : x % count);
  }
};

}  // namespace hashbag
