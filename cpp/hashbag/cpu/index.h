// The collision-free index from ids to rows. It grows by splitting one segment at a time, so that neither
// time nor memory jumps with the size of the table.
#pragma once

#include <vector>

#include "hashbag/core/index_view.h"
#include "hashbag/cpu/pages.h"

namespace hashbag {

class Index {
 public:
  Index();
  Index(const Index& other);
  Index(Index&&) noexcept = default;

  /// Valid until the next insertion.
  const IndexView& view() const { return view_; }
  size_t bytes() const;

  /// Adds an id that is absent. Throws std::bad_alloc with nothing changed.
  void add(Id id, Row row);

  /// Returns the id's row, or kNoRow if it was absent.
  Row erase(Id id) noexcept;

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
};

}  // namespace hashbag
