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

std::optional<BadCell> encode_row(const TextBatch& batch, const ColumnRoles& roles, size_t row,
                                  const SampleBuffers& out, size_t sample) {
  const std::optional<bool> label = parse_label(trim(batch.columns[roles.label][row]));
  if (!label) return BadCell{row, roles.label, Fault::kLabel};
  out.labels[sample] = *label ? 1.0F : 0.0F;

  float* dense = out.dense.data() + sample * roles.dense.size();
  for (const size_t column : roles.dense) {
    const std::string_view cell = trim(batch.columns[column][row]);
    const std::optional<double> number = parse_number(cell);
    if (!number && !is_missing(cell)) return BadCell{row, column, Fault::kNumber};
    *dense++ = number ? compress(*number) : 0.0F;
  }

  int64_t* ids = out.ids.data() + sample * roles.sparse.size();
  for (const size_t column : roles.sparse) {
    const std::string_view cell = trim(batch.columns[column][row]);
    // A stray quote makes one cell of the lines that follow it, which would otherwise vanish.
    if (std::any_of(cell.begin(), cell.end(), [](char c) { return c == '\n' || c == '\r'; })) {
      return BadCell{row, column, Fault::kLineBreak};
    }
    *ids++ = token_id(cell);
  }
  return std::nullopt;
}

}  // namespace

Encoded encode(const TextBatch& batch, const ColumnRoles& roles, const SampleBuffers& out) {
  check_arguments(batch, roles, out);
  const std::vector<size_t> rows = filled_rows(batch);
  // One slot a task, so that the cell reported does not depend on which thread came first.
  std::vector<std::optional<BadCell>> bad_cells(rows.size() / kRowsPerTask + 1);
  parallel_ranges(rows.size(), kRowsPerTask, [&](size_t begin, size_t end) {
    std::optional<BadCell> bad;
    for (size_t sample = begin; sample < end && !bad; ++sample) {
      bad = encode_row(batch, roles, rows[sample], out, sample);
    }
    bad_cells[begin / kRowsPerTask] = bad;
  });
  for (const std::optional<BadCell>& bad : bad_cells) {
    if (bad) return {.samples = 0, .bad_cell = bad};
  }
  return {.samples = rows.size(), .bad_cell = std::nullopt};
}

}  // namespace hashbag::features
