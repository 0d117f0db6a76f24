// Brings the rows of a lookup's indirect tables, those that are cached or on a device, within reach of
// kernels.
#pragma once

#include "hashbag/store/cache.h"
#include "hashbag/store/layout.h"

namespace hashbag {

class Reach {
 public:
  /// The outputs' rows have been found. They stay in the cache for as long as this lives.
  Reach(std::span<const Table> tables, std::span<const Output> outputs, Cache::Purpose purpose);

  /// Points a range of output `o` at where its rows are.
  BagRange redirect(uint32_t o, BagRange range) const;

 private:
  std::span<const Table> tables_;
  std::span<const Output> outputs_;
  std::unique_lock<std::recursive_mutex> hold_;
  Scratch<Row> places_;
  std::vector<size_t> firsts_;
};

}  // namespace hashbag
