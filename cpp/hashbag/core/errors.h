// The engine's errors. Bad input is a std::invalid_argument, and a lack of memory a std::bad_alloc.
#pragma once

#include <span>
#include <sstream>
#include <stdexcept>
#include <string>

namespace hashbag {

/// A table would pass its `max_rows`.
class TableFullError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// Throws an `Error` whose message joins `parts`.
template <typename Error = std::invalid_argument, typename... Parts>
[[noreturn]] __attribute__((noinline, cold)) void reject(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(message.str());
}

/// Lists names for a message, leaving out the end of a long list.
inline std::string quote_all(std::span<const std::string> names) {
  constexpr size_t kMostShown = 8;
  std::string text;
  for (size_t i = 0; i < names.size() && i < kMostShown; ++i) {
    text.append(i > 0 ? ", \"" : "\"").append(names[i]).append("\"");
  }
  if (names.size() > kMostShown)
    text.append(" and ").append(std::to_string(names.size() - kMostShown)).append(" more");
  return names.empty() ? "none" : text;
}

}  // namespace hashbag
