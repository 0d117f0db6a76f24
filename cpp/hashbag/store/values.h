// All the numbers of one table's rows: its weights and its optimizers' state, in their memory and maybe in a
// cache. Whoever reads or writes a matrix directly asks `flush` or `release` where in it those rows are.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/cpu/scratch.h"
#include "hashbag/store/homes.h"
#include "hashbag/store/matrix.h"

namespace hashbag {

class Cache;

class RowValues {
 public:
  RowValues(uint32_t dim, Format format, Memory memory) : weights_(dim, format, std::move(memory)) {}
  /// Copies the weights. Optimizer state and the cache stay with the original.
  RowValues(const RowValues& other);
  RowValues(RowValues&&) noexcept = default;

  Matrix& weights() { return weights_; }
  const Matrix& weights() const { return weights_; }

  /// Makes zeroed state, which lasts for as long as the caller holds it.
  std::shared_ptr<Matrix> new_state(uint32_t width);
  template <typename Body>
  void for_each_state(const Body& body) const {
    for (const auto& weak : states_) {
      if (const auto state = weak.lock()) body(state);
    }
  }

  /// Where the arithmetic is done: on the rows' device or their cache's, or else (null) on the host.
  Device* device() const;
  /// Whether the host's kernels work on the matrices themselves.
  bool direct() const { return cache_ == nullptr && weights_.device() == nullptr; }
  Cache* cache() const { return cache_; }
  uint32_t tenant() const { return tenant_; }
  size_t index_bytes() const;

  /// Brings the matrices up to date with the cache, and returns where the rows lie in them.
  [[nodiscard]] Scratch<Row> flush(std::span<const Row> rows) const;
  /// The same, and takes the rows out of the cache.
  [[nodiscard]] Scratch<Row> release(std::span<const Row> rows);
  /// For rows that are not in the cache. It overwrites `rows`.
  void initialize(const InitialValues& initial, const Id* ids, std::span<Row> rows) noexcept;
  /// For rows that lose their values: takes them out of the cache, and zeroes their state.
  void discard(std::span<const Row> rows) noexcept;
  /// Zeroes all state and, with `weights_too`, leaves no rows.
  void reset(bool weights_too);

  /// Throws with nothing changed. The table must have no cache meanwhile.
  void move(const Memory& memory);

 private:
  friend class Cache;

  /// With every row at its own number.
  Matrix copy(const Matrix& matrix, const Memory& memory) const;

  Matrix weights_;
  Homes homes_;
  std::vector<std::weak_ptr<Matrix>> states_;
  Cache* cache_ = nullptr;
  uint32_t tenant_ = 0;
};

}  // namespace hashbag
