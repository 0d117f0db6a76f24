#include "hashbag/exchange/parcels.h"

namespace hashbag {

Parcels::Parcels(std::vector<size_t> sizes, uint32_t rank, std::shared_ptr<const Parcels> own)
    : own_(std::move(own)) {
  if (own_) sizes.at(rank) = 0;
  const std::vector<size_t> starts = offsets(sizes, rank);
  remote_bytes_ = starts[rank];
  memory_ = Scratch<std::byte>(remote_bytes_ + sizes[rank] + 1);  // never null
  parts_.reserve(sizes.size());
  for (size_t r = 0; r < sizes.size(); ++r) parts_.emplace_back(memory_.data() + starts[r], sizes[r]);
  if (own_) parts_[rank] = own_->of(rank);
}

std::vector<size_t> Parcels::offsets(std::span<const size_t> sizes, uint32_t rank) {
  std::vector<size_t> starts(sizes.size());
  size_t next = 0;
  for (size_t r = 0; r < sizes.size(); ++r) {
    if (r != rank) starts[r] = std::exchange(next, next + sizes[r]);
  }
  starts.at(rank) = next;
  return starts;
}

}  // namespace hashbag
