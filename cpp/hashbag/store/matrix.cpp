#include "hashbag/store/matrix.h"

#include <cstring>

namespace hashbag {

void Matrix::gather(std::span<const Row> rows, std::byte* out) const {
  constexpr size_t kAhead = 16, kLine = 64, kMostPrefetched = 8 * kLine;
  const size_t bytes = row_bytes();
  const auto at = [&](size_t i) { return (*this)[rows[i] < rows_ ? rows[i] : kNoRow]; };
  for (size_t i = 0; i < rows.size(); ++i) {
    const std::byte* later = at(std::min(i + kAhead, rows.size() - 1));
    for (size_t byte = 0; byte < std::min(bytes, kMostPrefetched); byte += kLine)
      __builtin_prefetch(later + byte);
    std::memcpy(out + i * bytes, at(i), bytes);
  }
}

}  // namespace hashbag
