#include "hashbag/store/values.h"

#include <array>
#include <numeric>

#include "hashbag/store/cache.h"

namespace hashbag {

RowValues::RowValues(const RowValues& other)
    : weights_(other.copy(other.weights_, other.weights_.memory())) {}

Matrix RowValues::copy(const Matrix& matrix, const Memory& memory) const {
  if (cache_ != nullptr) cache_->flush();
  if (!homes_.shuffled()) return {matrix, memory};
  Matrix ordered(matrix.width(), matrix.format(), memory);
  ordered.grow(weights_.rows());
  std::array<Row, 512> rows;
  std::array<Row, 512> homes;
  const Scratch<std::byte> values(rows.size() * matrix.row_bytes());
  for (size_t first = 0; first < weights_.rows(); first += rows.size()) {
    const std::span some = std::span(rows).first(std::min(rows.size(), weights_.rows() - first));
    std::iota(some.begin(), some.end(), static_cast<Row>(first));
    homes_.locate(some, homes.data());
    matrix.gather({homes.data(), some.size()}, values.data());
    ordered.put(some, values.data());
  }
  return ordered;
}

std::shared_ptr<Matrix> RowValues::new_state(uint32_t width) {
  auto state = std::make_shared<Matrix>(width, Format::kFp32, weights_.memory());
  if (cache_ != nullptr) cache_->empty();  // its slots have no room for this state
  std::erase_if(states_, [](const auto& weak) { return weak.expired(); });
  states_.emplace_back(state);
  return state;
}

Device* RowValues::device() const { return cache_ != nullptr ? cache_->device() : weights_.device(); }

size_t RowValues::index_bytes() const {
  return homes_.bytes() + (cache_ != nullptr ? cache_->index_bytes(tenant_) : 0);
}

Scratch<Row> RowValues::flush(std::span<const Row> rows) const {
  Scratch<Row> homes(rows.size());
  if (cache_ != nullptr) cache_->flush(tenant_, rows);
  homes_.locate(rows, homes.data());
  return homes;
}

Scratch<Row> RowValues::release(std::span<const Row> rows) {
  Scratch<Row> homes = flush(rows);
  if (cache_ != nullptr) cache_->forget(tenant_, rows);
  return homes;
}

void RowValues::initialize(const InitialValues& initial, const Id* ids, std::span<Row> rows) noexcept {
  if (homes_.shuffled()) homes_.locate(rows, rows.data());
  weights_.initialize(initial, ids, rows.data(), rows.size());
}

void RowValues::discard(std::span<const Row> rows) noexcept {
  if (cache_ != nullptr) cache_->forget(tenant_, rows);
  std::array<Row, 2048> homes;
  for (size_t first = 0; first < rows.size(); first += homes.size()) {
    const std::span some = rows.subspan(first, std::min(homes.size(), rows.size() - first));
    homes_.locate(some, homes.data());
    for_each_state([&](const auto& state) { state->clear({homes.data(), some.size()}); });
  }
}

void RowValues::reset(bool weights_too) {
  const auto emptied = [](const Matrix& old) { return Matrix(old.width(), old.format(), old.memory()); };
  if (cache_ != nullptr) cache_->empty();
  for_each_state([&](const auto& state) { *state = emptied(*state); });
  if (weights_too) weights_ = emptied(weights_);
  homes_ = {};
}

void RowValues::move(const Memory& memory) {
  Matrix weights = copy(weights_, memory);
  std::vector<std::pair<std::shared_ptr<Matrix>, Matrix>> states;
  for_each_state([&](const auto& state) { states.emplace_back(state, copy(*state, memory)); });
  weights_ = std::move(weights);
  homes_ = {};
  for (auto& [state, moved] : states) *state = std::move(moved);
}

}  // namespace hashbag
