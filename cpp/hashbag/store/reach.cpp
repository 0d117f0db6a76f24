#include "hashbag/store/reach.h"

namespace hashbag {

Reach::Reach(std::span<const Table> tables, std::span<const Output> outputs, Cache::Purpose purpose)
    : tables_(tables), outputs_(outputs) {
  Cache* cache = nullptr;
  size_t total = 0;
  for (const Output& output : outputs) {
    firsts_.push_back(total);
    if (Cache* own = tables[output.table].values().cache()) {
      cache = own;
      total += output.id_count;
    }
  }
  if (cache == nullptr) return;
  places_ = Scratch<Row>(total);
  std::vector<Cache::Need> needs;
  for (size_t o = 0; o < outputs.size(); ++o) {
    const RowValues& values = tables[outputs[o].table].values();
    if (values.cache() != nullptr)
      needs.push_back({values.tenant(), {outputs[o].rows, outputs[o].id_count}, places_.data() + firsts_[o]});
  }
  hold_ = cache->hold();
  cache->fill(needs, purpose);
}

BagRange Reach::redirect(uint32_t o, BagRange range) const {
  const RowValues& values = tables_[outputs_[o].table].values();
  if (values.cache() == nullptr) return range;
  const MatrixView slots = values.cache()->view(values.tenant(), values.weights());
  range.table = slots.data;
  range.pitch = slots.pitch;
  range.rows = places_.data() + firsts_[o];
  return range;
}

}  // namespace hashbag
