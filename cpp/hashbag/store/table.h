// One table: which ids it holds, and their rows.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/core/initial.h"
#include "hashbag/cpu/index.h"
#include "hashbag/store/config.h"
#include "hashbag/store/matrix.h"

namespace hashbag {

struct TableStats {
  size_t rows;
  size_t weight_bytes;
  size_t state_bytes;
  size_t index_bytes;
};

class Table {
 public:
  Table(TableConfig config, uint64_t seed);
  /// Copies the rows. Optimizer state stays with the original.
  Table(const Table& other) = default;
  Table(Table&&) noexcept = default;

  const TableConfig& config() const { return config_; }
  uint32_t dim() const { return weights_.width(); }
  size_t size() const { return size_; }
  TableStats stats() const;

  /// Writes the `size()` ids in rising order.
  void ids(Id* out) const;

  /// Writes one row of `dim()` values for each id; zeros for an id that is absent.
  void read(std::span<const Id> ids, float* out) const { read(ids, weights_, out); }

  /// Sets rows, inserting ids as needed; of duplicates the last wins. Throws with nothing changed.
  void write(std::span<const Id> ids, const float* rows);

  /// Removes ids and their optimizer state. In a hash_size table it gives rows their initial values again.
  void erase(std::span<const Id> ids);

  /// A frozen table reads as in eval mode, and keeps no gradient.
  bool frozen() const { return frozen_; }
  void set_frozen(bool frozen) { frozen_ = frozen; }

  // The rest serves lookups and optimizers.

  /// Writes each id's row or kNoRow, on the caller's thread, and returns whether any was absent.
  bool find(std::span<const Id> ids, Row* rows) const;
  /// The same for those of `rows` that are kNoRow.
  bool find_absent(std::span<const Id> ids, Row* rows) const;

  /// Makes zeroed per-row state that follows this table's erasures for as long as the caller holds it.
  std::shared_ptr<Matrix> new_state(uint32_t width);
  bool has_optimizer() const;
  void read(std::span<const Id> ids, const Matrix& from, float* out) const;

  Matrix& weights() { return weights_; }
  const Matrix& weights() const { return weights_; }
  const InitialValues& initial() const { return initial_; }

  /// Rises whenever an id loses its row, which voids the rows that earlier lookups found.
  uint64_t erasures() const { return erasures_; }
  /// Rises whenever any row's value may have changed.
  uint64_t version() const { return version_; }
  void touch() { ++version_; }

 private:
  friend class Assignment;
  friend class Insertion;

  /// Optimizers' state, which a copy of the table does not share.
  struct States : std::vector<std::weak_ptr<Matrix>> {
    States() = default;
    States(const States& /*other*/) : States() {}
    States(States&&) noexcept = default;
  };

  Row add(Id id, uint64_t limit);
  void remove(Id id) noexcept;
  void clear_state(Row row) noexcept;

  TableConfig config_;
  InitialValues initial_;
  Index index_;
  Matrix weights_;
  States states_;
  size_t size_ = 0;
  Row free_ = kNoRow;  ///< The first free row; each holds the number of the next.
  uint64_t erasures_ = 0;
  uint64_t version_ = 0;
  bool frozen_ = false;
};

}  // namespace hashbag
