// Parses cells by hand: strtod follows the locale, and from_chars takes neither "+1" nor a decimal comma.
#include "hashbag/features/cells.h"

#include <algorithm>
#include <array>

namespace hashbag::features {
namespace {

bool equals_in_any_case(std::string_view cell, std::string_view lower) {
  return std::equal(cell.begin(), cell.end(), lower.begin(), lower.end(),
                    [](char c, char l) { return (c >= 'A' && c <= 'Z' ? c - 'A' + 'a' : c) == l; });
}

/// Removes the first character if it is one of two.
bool take(std::string_view& text, char one, char other) {
  const bool found = !text.empty() && (text.front() == one || text.front() == other);
  if (found) text.remove_prefix(1);
  return found;
}

double take_sign(std::string_view& text) {
  const bool negative = text.starts_with('-');
  take(text, '-', '+');
  return negative ? -1 : 1;
}

/// Moves the leading digits onto the end of `value` and returns their count.
int take_digits(std::string_view& text, double& value) {
  int count = 0;
  for (; !text.empty() && text.front() >= '0' && text.front() <= '9'; text.remove_prefix(1), ++count) {
    value = value * 10 + (text.front() - '0');
  }
  return count;
}

}  // namespace

bool is_missing(std::string_view cell) {
  static constexpr std::array<std::string_view, 8> kMarks = {"na",   "n/a",  "nan",  "null",
                                                             "none", "#n/a", "<na>", "\\n"};
  if (cell.size() > 4) return false;
  return cell.empty() || std::any_of(kMarks.begin(), kMarks.end(),
                                     [&](std::string_view mark) { return equals_in_any_case(cell, mark); });
}

std::optional<double> parse_number(std::string_view cell) {
  const double sign = take_sign(cell);
  double value = 0;
  const int whole_digits = take_digits(cell, value);
  const bool could_be_thousands = whole_digits <= 3 && value > 0;
  const int decimals = take(cell, '.', ',') ? take_digits(cell, value) : 0;
  if (whole_digits + decimals == 0 || (could_be_thousands && decimals == 3 && cell.empty()))
    return std::nullopt;

  double exponent = 0;
  if (take(cell, 'e', 'E')) {
    const double exponent_sign = take_sign(cell);
    if (take_digits(cell, exponent) == 0) return std::nullopt;
    exponent *= exponent_sign;
  }
  exponent -= decimals;
  // Dividing by an exact power of ten keeps "260.0" equal to "260"; multiplying by 0.1 would not.
  if (exponent < 0) value /= std::pow(10.0, -exponent);
  if (exponent > 0) value *= std::pow(10.0, exponent);
  if (!cell.empty() || !std::isfinite(value)) return std::nullopt;
  return sign * value;
}

std::optional<bool> parse_label(std::string_view cell) {
  const std::optional<double> number = parse_number(cell);
  if (number == 0.0 || equals_in_any_case(cell, "false")) return false;
  if (number == 1.0 || equals_in_any_case(cell, "true")) return true;
  return std::nullopt;
}

}  // namespace hashbag::features
