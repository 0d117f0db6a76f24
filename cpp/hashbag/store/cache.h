// Hot rows of slower tables, with their optimizer state, in the model's own memory and within one budget.
//
// A slot holds one row's weights and states side by side. Its place, in units from the start of the cache,
// serves the kernels as a row number, and place 0 holds zeros. Slots of one size share a CLOCK hand, whatever
// their table. Sizes take room as they need it, and if one cannot hold its part of a batch, the cache starts
// afresh.
#pragma once

#include <mutex>
#include <span>
#include <vector>

#include "hashbag/cpu/array.h"
#include "hashbag/cpu/scratch.h"
#include "hashbag/store/values.h"

namespace hashbag {

/// Of one table.
struct CacheStats {
  uint64_t cache_reads = 0;   ///< Ids that lookups have found rows for.
  uint64_t cache_misses = 0;  ///< Rows that were fetched for them, at the lookup or ahead of it.
  size_t cache_bytes = 0;
};

class Cache {
 public:
  /// `tenants` must outlive this, and stay where they are. A null `device` is the host.
  Cache(size_t budget, std::shared_ptr<Device> device, std::span<RowValues* const> tenants);
  Cache(const Cache&) = delete;
  /// What `flush` has not written back is lost.
  ~Cache();

  Device* device() const { return arena_.memory().device.get(); }
  CacheStats stats(uint32_t tenant) const;
  /// Of the map from a table's rows to their places, which is outside the budget.
  size_t index_bytes(uint32_t tenant) const;

  /// Hold it from `fill` until the places have been used, unless the store is yours alone.
  std::unique_lock<std::recursive_mutex> hold() const { return std::unique_lock(mutex_); }

  enum class Purpose : uint8_t { kAhead, kLookup, kGradient, kUpdate };
  struct Need {
    uint32_t tenant;
    std::span<const Row> rows;
    Row* places;  ///< One for each row.
  };
  /// Brings rows in. Throws std::invalid_argument, with the size needed, if they do not fit together.
  void fill(std::span<const Need> needs, Purpose purpose);
  /// One of a tenant's matrices, by place. Valid until the next `fill`.
  MatrixView view(uint32_t tenant, const Matrix& matrix) const;

  /// Writes changed rows back, and keeps them.
  void flush(uint32_t tenant, std::span<const Row> rows);
  void flush();
  /// Drops rows, changed or not.
  void forget(uint32_t tenant, std::span<const Row> rows) noexcept;
  /// Writes everything back, and frees all slots.
  void empty();

 private:
  /// Of one row of a table.
  struct Entry {
    Row place;
    uint32_t mark;  ///< The round that last asked for it, times four, plus these:
  };
  static constexpr uint32_t kChanged = 1, kUsedAgain = 2;

  /// Free if its row's entry names another place.
  struct Slot {
    Row place;
    uint32_t tenant;
    Row row;
  };

  struct Size {
    size_t units;
    std::vector<Slot> slots{};
    size_t hand = 0;
  };

  struct Column {
    std::weak_ptr<Matrix> state;
    size_t offset;
  };

  struct Tenant {
    RowValues* values;
    Array<Entry> entries{};
    std::vector<Column> states{};
    size_t size = 0;  ///< Among `sizes_`.
    size_t held = 0;
    CacheStats stats{};
    std::vector<Row> wanted{};
    std::vector<Row> leaving{};
  };

  void lay_out();
  bool try_fill(std::span<const Need> needs, Purpose purpose);
  /// Chooses slots for `count` rows, and makes new ones where the budget allows. Returns false if too few.
  bool choose(Size& size, size_t count, std::vector<size_t>& chosen);
  bool add_slot(Size& size, size_t limit);
  size_t cost(const Size& size) const { return size.units * unit_ + sizeof(Slot); }
  bool is_taken(const Slot& slot) const {
    return tenants_[slot.tenant].entries[slot.row].place == slot.place;
  }
  /// Copies rows that have places to their matrices, or from them.
  void transfer(Tenant& tenant, std::span<const Row> rows, bool inwards);
  void write_back(Tenant& tenant);

  mutable std::recursive_mutex mutex_;
  size_t budget_;
  size_t unit_ = 16;
  Block arena_;
  std::vector<Tenant> tenants_;
  std::vector<Size> sizes_;  ///< Empty until the first fill.
  size_t zero_units_ = 0;
  size_t next_unit_ = 0;
  size_t spent_ = 0;
  uint32_t round_ = 0;
  Scratch<std::byte> staging_;
};

}  // namespace hashbag
