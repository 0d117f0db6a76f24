#include "hashbag/serving/collection.h"

#include <cstring>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/sort.h"

namespace hashbag {

FrozenLookup FrozenCollection::lookup(const Wiring& wiring, const Batch& batch, bool pooled) const {
  if (pooled && config_.weighted && !batch.weights) {
    reject("the collection is weighted, but features ", quote_all(wiring.keys), " have no weights");
  }
  FrozenLookup result{Layout(config_.tables, wiring, batch, pooled), {}};
  const Layout& layout = result.layout;
  float* values = result.values.fit(std::max<size_t>(layout.floats(), 1));
  const auto pool = kernels().pool_frozen;
  layout.for_each_tile(layout.work(), [&](uint32_t o, uint32_t first_bag, uint32_t end_bag) {
    const Output& output = layout.outputs()[o];
    pool(tables_[output.table],
         {output.bags, first_bag, end_bag, output.mean, output.ids,
          config_.weighted ? output.weights : nullptr},
         values + output.offset, output.stride);
  });
  return result;
}

std::vector<Id> FrozenCollection::ids(size_t t) const {
  const FrozenRows& rows = table(t);
  std::vector<Id> ids;
  for (uint64_t slot = 0; rows.rows > 0 && slot < rows.slots(); ++slot) {
    auto id = static_cast<Id>(slot);
    if (rows.keyed()) std::memcpy(&id, rows.records + slot * rows.stride, sizeof id);
    if (rows.slot_of(id) == slot) ids.push_back(id);
  }
  sort_ids(ids);
  return ids;
}

void FrozenCollection::read(size_t t, std::span<const Id> ids, float* out) const {
  constexpr size_t kGrain = 2048;
  const FrozenRows& rows = table(t);
  parallel_ranges(ids.size(), kGrain, [&](size_t begin, size_t end) {
    kernels().pool_frozen(rows, {Bags{}, 0, static_cast<uint32_t>(end - begin), false, &ids[begin], nullptr},
                          out + begin * rows.dim, rows.dim);
  });
}

}  // namespace hashbag
