// What the text of one cell means: a number, a label or an id. No rule looks at any other cell, so a cell
// means the same in every file.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

#include "hashbag/core/hash.h"

namespace hashbag::features {

inline std::string_view trim(std::string_view cell) {
  const auto is_space = [](char c) { return c == ' ' || c == '\t'; };
  while (!cell.empty() && is_space(cell.front())) cell.remove_prefix(1);
  while (!cell.empty() && is_space(cell.back())) cell.remove_suffix(1);
  return cell;
}

/// Whether a trimmed cell is empty, or is what R, pandas, a database or a spreadsheet writes for that.
bool is_missing(std::string_view cell);

/// Reads a finite decimal number, with a point or a comma. It refuses the likes of `1,382` and `1.382`, which
/// are a thousand times larger in one country than in another.
std::optional<double> parse_number(std::string_view cell);

/// Reads 0 or 1 in any spelling of the number, or true or false in any letter case.
std::optional<bool> parse_label(std::string_view cell);

/// sign(x) log(1 + |x|): brings counts of any size and sign to a range that an MLP can take.
inline float compress(double value) {
  return static_cast<float>(std::copysign(std::log(1 + std::abs(value)), value));
}

/// The id of a trimmed token. It hashes the text, since `05e12345` is no number and `00` is not `0`.
inline int64_t token_id(std::string_view cell) {
  // Criteo's tokens have eight bytes, and a constant length turns the hash's loops into one load.
  if (cell.size() == 8) return static_cast<int64_t>(hash_text(cell.substr(0, 8)));
  return static_cast<int64_t>(hash_text(is_missing(cell) ? std::string_view() : cell));
}

}  // namespace hashbag::features
