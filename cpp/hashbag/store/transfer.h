// Moves all that a table holds out and in, in chunks of the caller's size, for checkpoints.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "hashbag/store/table.h"

namespace hashbag {

/// Some rows in the caller's memory. Every column has an entry for each id.
struct Columns {
  struct State {
    Matrix* matrix;  ///< An optimizer's, for the table.
    float* values;
  };

  std::span<Id> ids;
  std::byte* weights;       ///< In the table's format.
  int64_t* uses = nullptr;  ///< Each row's last step and count, for a table that evicts.
  std::vector<State> states{};
};

class Transfer {
 public:
  /// An export starts at cursor 0, and needs room for this many. The table must not change until it ends.
  static constexpr size_t kLeastRoom = 8;

  struct Chunk {
    size_t count;
    std::optional<size_t> next;  ///< The cursor to go on from.
  };

  /// In no fixed order.
  static Chunk export_rows(const Table& table, size_t cursor, bool changed_only, const Columns& to);
  static Chunk export_counts(const Table& table, size_t cursor, std::span<Admission::Count> to);

  /// Each skips the ids of other shards. Neither admission nor `max_rows` applies.
  static void import_rows(Table& table, const Columns& from);
  static void import_counts(Table& table, std::span<const Admission::Count> from);
};

}  // namespace hashbag
