#include "hashbag/store/transfer.h"

#include <algorithm>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/parallel.h"
#include "hashbag/store/insertion.h"

namespace hashbag {
namespace {

constexpr size_t kGrain = 4096;
constexpr size_t kAhead = 16;

void check_room(size_t room) {
  if (room < Transfer::kLeastRoom)
    reject("an export needs room for at least ", Transfer::kLeastRoom, " rows");
}

/// Calls `body(matrix, column)` for the weights and for each state.
template <typename Body>
void for_each_matrix(const Table& table, const Columns& columns, const Body& body) {
  body(table.weights(), columns.weights);
  for (const auto& [matrix, values] : columns.states) {
    if (matrix->width() > 0) body(*matrix, reinterpret_cast<std::byte*>(values));
  }
}

}  // namespace

Transfer::Chunk Transfer::export_rows(const Table& table, size_t cursor, bool changed_only,
                                      const Columns& to) {
  check_room(to.ids.size());
  const Changes* const changes = changed_only ? table.changes_.get() : nullptr;
  if (changed_only && table.saved_as() == 0)
    reject("table \"", table.config().name, "\": its changes have not been tracked");
  const Scratch<Row> rows(to.ids.size());
  size_t room = to.ids.size();
  const auto note = [&, ids = to.ids](Id id, Row row) {
    ids[ids.size() - room] = id;
    rows[ids.size() - room] = row;
    room -=
        static_cast<size_t>(row != kNoRow) & static_cast<size_t>(changes == nullptr || changes->changed(row));
  };
  std::optional<size_t> next;
  if (table.config().hash_size) {
    for (; cursor < table.size() && room > 0; ++cursor)
      note(table.config().key_at(cursor), static_cast<Row>(cursor + 1));
    if (cursor < table.size()) next = cursor;
  } else {
    next = table.index_.scan(cursor, room, note);
  }

  const size_t count = to.ids.size() - room;
  const Scratch<Row> homes = table.values().flush({rows.data(), count});
  const SerialIf serial(table.device() != nullptr);
  parallel_ranges(count, kGrain, [&](size_t begin, size_t end) {
    for_each_matrix(table, to, [&](const Matrix& from, std::byte* column) {
      from.gather({&homes[begin], end - begin}, column + begin * from.row_bytes());
    });
    for (size_t i = begin; to.uses != nullptr && table.eviction_ && i < end; ++i) {
      const Use& use = (*table.eviction_)[rows[i]];
      to.uses[2 * i] = static_cast<int64_t>(use.step());
      to.uses[2 * i + 1] = static_cast<int64_t>(use.count());
    }
  });
  return {count, next};
}

Transfer::Chunk Transfer::export_counts(const Table& table, size_t cursor, std::span<Admission::Count> to) {
  check_room(to.size());
  if (!table.admission_) return {};
  size_t room = to.size();
  const auto next = table.admission_->scan(
      cursor, room, [&](const Admission::Count& count) { to[to.size() - room--] = count; });
  return {to.size() - room, next};
}

void Transfer::import_rows(Table& table, const Columns& from) {
  const Scratch<Id> ids(from.ids.size());
  const Scratch<size_t> positions(from.ids.size());
  size_t count = 0;
  for (size_t i = 0; i < from.ids.size(); ++i) {
    ids[count] = from.ids[i];
    positions[count] = i;
    count += table.config().owns(from.ids[i]) ? 1 : 0;
  }
  const Scratch<Row> rows(count);
  if (table.config().hash_size) {
    table.find({ids.data(), count}, rows.data());
  } else {
    std::fill_n(rows.data(), count, kNoRow);
  }
  Insertion insertion(table, {ids.data(), count}, rows.data());
  insertion.run(kMaxRows);
  for (const Columns::State& state : from.states) state.matrix->grow(table.weights().rows());
  const Scratch<Row> homes = table.values().release({rows.data(), count});
  const SerialIf serial(table.device() != nullptr);

  parallel_ranges(count, kGrain, [&](size_t begin, size_t end) {
    for_each_matrix(table, from, [&](const Matrix& to, const std::byte* column) {
      const std::byte* values = column + positions[begin] * to.row_bytes();
      Scratch<std::byte> packed;
      if (count < from.ids.size()) {
        values = packed.fit((end - begin) * to.row_bytes());
        for (size_t i = begin; i < end; ++i)
          std::copy_n(column + positions[i] * to.row_bytes(), to.row_bytes(),
                      &packed[(i - begin) * to.row_bytes()]);
      }
      to.put({&homes[begin], end - begin}, values);
    });
  });
  table.touch();
  if (table.changes_) table.changes_->note_changed({rows.data(), count});
  insertion.commit();
  for (size_t i = 0; from.uses != nullptr && table.eviction_ && i < count; ++i) {
    const auto step = std::min(static_cast<uint64_t>(from.uses[2 * positions[i]]), table.steps());
    table.eviction_->set(
        rows[i], {Use::mark_of(step, static_cast<uint64_t>(from.uses[2 * positions[i] + 1])), ids[i]});
    table.eviction_->enqueue(rows[i]);
  }
}

void Transfer::import_counts(Table& table, std::span<const Admission::Count> from) {
  if (!table.admission_) return;
  for (size_t i = 0; i < from.size(); ++i) {
    table.admission_->prefetch(from[std::min(i + kAhead, from.size() - 1)].id);
    if (table.config().owns(from[i].id)) table.admission_->restore(from[i]);
  }
}

}  // namespace hashbag
