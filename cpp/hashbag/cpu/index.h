// The collision-free index from ids to rows. It grows by splitting one segment at a time, so that neither
// time nor memory jumps with the size of the table.
#pragma once

#include <optional>
#include <vector>

#include "hashbag/core/index_view.h"
#include "hashbag/cpu/pages.h"

namespace hashbag {

class Index {
 public:
  /// A `sparse` index takes half as much memory again. It is for ids that come and go, where searches for
  /// absent ids would otherwise grow long.
  explicit Index(bool sparse = false);
  Index(const Index& other);
  Index(Index&&) noexcept = default;
  Index& operator=(Index&&) noexcept = default;

  /// Valid until the next insertion.
  const IndexView& view() const { return view_; }
  size_t bytes() const;

  /// Inlined by force, since GCC drops a call that does nothing but prefetch.
  __attribute__((always_inline)) void prefetch(Id id) const {
    __builtin_prefetch(view_.buckets + view_.home(id));
  }
  Row find(Id id) const {
    uint32_t bucket = view_.home(id);
    return view_.search(id, bucket);
  }
  /// Where the id's row is kept, or null. It must not be set to kNoRow.
  Row* slot(Id id) noexcept;

  /// Adds an id that is absent. Throws std::bad_alloc with nothing changed.
  void add(Id id, Row row);

  /// Returns the id's row, or kNoRow if it was absent.
  Row erase(Id id) noexcept;

  /// Erases the ids whose row has these `bits` under `mask`.
  void erase_where(Row mask, Row bits) noexcept;

  /// Calls `body(id, row)` for every slot from `cursor` on, with kNoRow for a free one, until the caller's
  /// `room` is too small for another bucket. Returns where to go on, unless it has come to the end.
  template <typename Body>
  std::optional<size_t> scan(size_t cursor, const size_t& room, const Body& body) const {
    for (const size_t end = bucket_count(); cursor < end; ++cursor) {
      if (room < Bucket::kSlots) return cursor;
      const Bucket& bucket = view_.buckets[cursor];
      for (uint32_t slot = 0; slot < Bucket::kSlots; ++slot) body(bucket.ids[slot], bucket.rows[slot]);
    }
    return std::nullopt;
  }

  /// Calls `body(id, row)` for every id, in no fixed order.
  template <typename Body>
  void for_each(Body body) const {
    visit(view_.buckets, bucket_count(), body);
  }

 private:
  struct Segment {
    uint32_t ids = 0;
    uint32_t depth = 0;  ///< Its ids share this many leading bits of their directory entry.
  };

  template <typename Body>
  static void visit(const Bucket* buckets, size_t count, Body body) {
    for (const Bucket* bucket = buckets; bucket != buckets + count; ++bucket) {
      for (uint32_t slot = 0; slot < bucket->used; ++slot) body(bucket->ids[slot], bucket->rows[slot]);
    }
  }

  size_t bucket_count() const { return segments_.size() * (size_t{view_.mask} + 1); }
  bool is_full(const Segment& segment) const;
  void place(Id id, Row row, uint32_t home);
  void widen();
  void split(uint32_t entry);
  void refill(const Bucket* old, size_t count);
  void refresh_view();

  Pages buckets_;
  std::vector<uint32_t> directory_;
  std::vector<Segment> segments_;
  IndexView view_{};
  uint32_t segment_ids_;
};

}  // namespace hashbag
