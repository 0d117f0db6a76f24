#include "hashbag/store/values.h"

#include "hashbag/store/cache.h"

namespace hashbag {
namespace {

const Matrix& flushed(const RowValues& values) {
  if (values.cache() != nullptr) values.cache()->flush();
  return values.weights();
}

}  // namespace

RowValues::RowValues(const RowValues& other) : weights_(flushed(other)) {}

std::shared_ptr<Matrix> RowValues::new_state(uint32_t width) {
  auto state = std::make_shared<Matrix>(width, Format::kFp32, weights_.memory());
  if (cache_ != nullptr) cache_->empty();  // its slots have no room for this state
  std::erase_if(states_, [](const auto& weak) { return weak.expired(); });
  states_.emplace_back(state);
  return state;
}

Device* RowValues::device() const { return cache_ != nullptr ? cache_->device() : weights_.device(); }

void RowValues::flush(std::span<const Row> rows) const {
  if (cache_ != nullptr) cache_->flush(tenant_, rows);
}

void RowValues::release(std::span<const Row> rows) {
  flush(rows);
  if (cache_ != nullptr) cache_->forget(tenant_, rows);
}

void RowValues::discard(std::span<const Row> rows) noexcept {
  if (cache_ != nullptr) cache_->forget(tenant_, rows);
  for_each_state([&](const auto& state) { state->clear(rows); });
}

void RowValues::reset(bool weights_too) {
  const auto emptied = [](const Matrix& old) { return Matrix(old.width(), old.format(), old.memory()); };
  if (cache_ != nullptr) cache_->empty();
  for_each_state([&](const auto& state) { *state = emptied(*state); });
  if (weights_too) weights_ = emptied(weights_);
}

void RowValues::move(const Memory& memory) {
  Matrix weights(weights_, memory);
  std::vector<std::pair<std::shared_ptr<Matrix>, Matrix>> states;
  for_each_state([&](const auto& state) { states.emplace_back(state, Matrix(*state, memory)); });
  weights_ = std::move(weights);
  for (auto& [state, moved] : states) *state = std::move(moved);
}

}  // namespace hashbag
