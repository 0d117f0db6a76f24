// One table: which ids it holds, and their rows.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "hashbag/core/initial.h"
#include "hashbag/cpu/index.h"
#include "hashbag/store/admission.h"
#include "hashbag/store/cache.h"
#include "hashbag/store/changes.h"
#include "hashbag/store/config.h"
#include "hashbag/store/eviction.h"

namespace hashbag {

namespace cuda {
class Mirror;
}

/// What a table's steps have done since it was made or reset.
struct TableTotals {
  uint64_t admitted = 0;  ///< Ids that were given a row.
  uint64_t refused = 0;   ///< Occurrences that learned nothing, since their id was not admitted yet.
  uint64_t evicted = 0;
  uint64_t expired = 0;
};

struct TableStats : TableTotals, CacheStats {
  size_t rows;
  size_t weight_bytes;
  size_t state_bytes;
  size_t index_bytes;
  size_t policy_bytes;  ///< For admission and eviction.
  size_t waiting;       ///< Ids that are counted but not admitted.
};

class Table {
 public:
  Table(TableConfig config, uint64_t seed);
  /// Copies the rows, with what admission and eviction know. Optimizer state stays with the original.
  Table(const Table& other) = default;
  Table(Table&&) noexcept = default;

  const TableConfig& config() const { return config_; }
  uint32_t dim() const { return weights().width(); }
  size_t size() const { return size_; }
  TableStats stats() const;

  /// Writes the `size()` ids in rising order.
  void ids(Id* out) const;

  /// Writes one row of `dim()` values for each id; zeros for an id that is absent.
  void read(std::span<const Id> ids, float* out) const { read(ids, weights(), out); }

  /// Sets rows, inserting ids as needed; of duplicates the last wins. Throws with nothing changed.
  void write(std::span<const Id> ids, const float* rows);

  /// Removes ids and their optimizer state. In a hash_size table it gives rows their initial values again.
  void erase(std::span<const Id> ids);

  /// Empties the table and its optimizers' state, as before a load.
  void reset(uint64_t seed, uint64_t steps);

  /// The clock of eviction: how many steps have had a gradient for the table.
  uint64_t steps() const { return steps_; }

  /// Starts tracking changes, under a token that is not zero.
  void mark_saved(uint64_t token) { changes_.reset(new Changes(token, weights().rows())); }
  /// That token, or zero if the table has changed in a way that is not tracked.
  uint64_t saved_as() const { return changes_ ? changes_->token() : 0; }
  /// The saved ids that have lost their rows since. Some may have new ones.
  std::span<const Id> erased() const { return changes_ ? changes_->erased() : std::span<const Id>(); }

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

  RowValues& values() { return values_; }
  const RowValues& values() const { return values_; }
  Matrix& weights() { return values_.weights(); }
  const Matrix& weights() const { return values_.weights(); }
  /// That which pools and updates the rows; null for the host.
  Device* device() const { return values_.device(); }
  /// Whether rows may be read before their lookup, and updated after their step.
  bool can_wait() const { return values_.direct() && !config_.evicts(); }
  const InitialValues& initial() const { return initial_; }

  /// Rises whenever an id loses its row, which voids the rows that earlier lookups found.
  uint64_t erasures() const { return erasures_; }
  /// Rises whenever any row's value may have changed.
  uint64_t version() const { return version_; }
  void touch() { ++version_; }
  void advance() { ++steps_; }

  /// Threads may call it at once for different rows.
  void note_updated(const RowRange& range) noexcept;

 private:
  friend class Assignment;
  friend class cuda::Mirror;
  friend class Insertion;
  friend class Store;
  friend class Transfer;
  friend class Turnover;

  /// A part that only some tables have, and that a copy of the table gets its own of.
  template <typename T>
  struct Extra : std::unique_ptr<T> {
    Extra() = default;
    Extra(const Extra& other) : std::unique_ptr<T>(other ? new T(*other) : nullptr) {}
    Extra(Extra&&) noexcept = default;
  };

  size_t free_rows() const { return weights().rows() - 1 - size_; }
  Row add(Id id, uint64_t limit);
  void remove(std::span<const Id> ids) noexcept;
  void move(const Memory& memory);
  void make_room();
  /// Gives an empty table the parts and rows that it starts with.
  void populate();

  TableConfig config_;
  InitialValues initial_;
  Index index_;
  RowValues values_;
  size_t size_ = 0;
  /// The rows that no id has. There is room for all, so that erasing cannot fail; it is untouched until then.
  Array<Row> free_;
  Extra<Admission> admission_;
  Extra<Eviction> eviction_;
  Extra<Changes> changes_;
  TableTotals totals_;
  uint64_t steps_ = 0;
  uint64_t erasures_ = 0;
  uint64_t version_ = 0;
  /// Rises with each `add` and `remove`, even those that are undone, since they reorder the free rows.
  uint64_t index_edits_ = 0;
  bool frozen_ = false;
};

}  // namespace hashbag
