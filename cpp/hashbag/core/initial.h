// A row's initial value: a function of the seed, the table's name and the id, and of nothing else.
#pragma once

#include "hashbag/core/hash.h"
#include "hashbag/core/types.h"

namespace hashbag {

struct InitialValues {
  uint64_t table_key;  ///< hash_text(name, seed)
  float low;
  float high;

  HASHBAG_SHARED uint64_t row_key(Id id) const { return mix64(static_cast<uint64_t>(id) ^ table_key); }

  /// The values in `columns` of a row. `Math` supplies `Floats`, `Words` and `to_floats`, either as scalars
  /// or as vectors. Both give the same bits, provided that multiplies and adds are not contracted.
  template <typename Math>
  HASHBAG_SHARED typename Math::Floats at(uint64_t key, typename Math::Words columns) const {
    typename Math::Words x = columns * 0x9E3779B9U + static_cast<uint32_t>(key);
    x = (x ^ (x >> 16)) * 0x85EBCA6BU;
    x = (x ^ (x >> 13) ^ static_cast<uint32_t>(key >> 32)) * 0xC2B2AE35U;
    x = (x ^ (x >> 16)) * 0x9E3779B1U;
    // Below 1 by enough that rounding cannot carry the result past `high`.
    const typename Math::Floats unit = Math::to_floats(x >> 9) * 0x1p-23F;
    return unit * (high - low) + low;
  }
};

}  // namespace hashbag
