// Applies the rules for cells to every row of a batch, on all threads.
#include "hashbag/features/encode.h"

#include <algorithm>
#include <stdexcept>

#include "hashbag/cpu/parallel.h"
#include "hashbag/features/cells.h"

namespace hashbag::features {
namespace {

constexpr size_t kRowsPerTask = 256;

void check_arguments(const TextBatch& batch, const ColumnRoles& roles, const SampleBuffers& out) {
  const auto absent = [&](size_t column) { return column >= batch.columns.size(); };
  if (absent(roles.label) || std::any_of(roles.dense.begin(), roles.dense.end(), absent) ||
      std::any_of(roles.sparse.begin(), roles.sparse.end(), absent)) {
    throw std::invalid_argument("encode: a role names a column that the batch does not have");
  }
  if (out.labels.size() < batch.rows || !out.has_shape(roles.dense.size(), roles.sparse.size())) {
    throw std::invalid_argument("encode: the buffers do not fit the batch");
  }
}

std::vector<size_t> filled_rows(const TextBatch& batch) {
  std::vector<size_t> rows;
  rows.reserve(batch.rows);
  for (size_t row = 0; row < batch.rows; ++row) {
    const auto filled = [&](const TextColumn& column) { return !trim(column[row]).empty(); };
    if (std::any_of(batch.columns.begin(), batch.columns.end(), filled)) rows.push_back(row);
  }
  return rows;
}

/// A stray quote makes one cell of the lines that follow it, which would otherwise vanish.
bool has_line_break(std::string_view text) {
  return text.find('\n') != std::string_view::npos || text.find('\r') != std::string_view::npos;
}

/// Encodes some rows into the samples from `first` on, and returns the first bad cell among them. It goes
/// column by column, as Arrow stores them.
std::optional<BadCell> encode_rows(const TextBatch& batch, const ColumnRoles& roles,
                                   std::span<const size_t> rows, const SampleBuffers& out, size_t first) {
  std::optional<BadCell> bad;
  const auto for_cells = [&](size_t column, Fault fault, const auto& encode_cell) {
    const TextColumn cells = batch.columns[column];
    for (size_t i = 0; i < rows.size(); ++i) {
      const bool good = encode_cell(trim(cells[rows[i]]), first + i);
      if (!good && (!bad || rows[i] < bad->row)) bad = BadCell{rows[i], column, fault};
    }
  };

  for_cells(roles.label, Fault::kLabel, [&](std::string_view cell, size_t sample) {
    const std::optional<bool> label = parse_label(cell);
    out.labels[sample] = static_cast<float>(label.value_or(false));
    return label.has_value();
  });
  for (size_t f = 0; f < roles.dense.size(); ++f) {
    for_cells(roles.dense[f], Fault::kNumber, [&](std::string_view cell, size_t sample) {
      const std::optional<double> number = parse_number(cell);
      out.dense[sample * roles.dense.size() + f] = number ? compress(*number) : 0.0F;
      return number || is_missing(cell);
    });
  }
  for (size_t f = 0; f < roles.sparse.size(); ++f) {
    for_cells(roles.sparse[f], Fault::kLineBreak, [&](std::string_view cell, size_t sample) {
      out.ids[sample * roles.sparse.size() + f] = token_id(cell);
      return true;
    });
  }
  // Columns without a role too: rows could vanish into any of them.
  for (size_t column = 0; column < batch.columns.size(); ++column) {
    if (!has_line_break(batch.columns[column].text(rows.front(), rows.back() + 1))) continue;
    for_cells(column, Fault::kLineBreak,
              [](std::string_view cell, size_t /*sample*/) { return !has_line_break(cell); });
  }
  return bad;
}

}  // namespace

Encoded encode(const TextBatch& batch, const ColumnRoles& roles, const SampleBuffers& out) {
  check_arguments(batch, roles, out);
  const std::vector<size_t> rows = filled_rows(batch);
  // One slot a task, so that the cell reported does not depend on which thread came first.
  std::vector<std::optional<BadCell>> bad_cells(rows.size() / kRowsPerTask + 1);
  parallel_ranges(rows.size(), kRowsPerTask, [&](size_t begin, size_t end) {
    bad_cells[begin / kRowsPerTask] =
        encode_rows(batch, roles, std::span(rows).subspan(begin, end - begin), out, begin);
  });
  for (const std::optional<BadCell>& bad : bad_cells) {
    if (bad) return {.samples = 0, .bad_cell = bad};
  }
  return {.samples = rows.size(), .bad_cell = std::nullopt};
}

}  // namespace hashbag::features
