#include "hashbag/serving/encode.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "hashbag/core/errors.h"
#include "hashbag/core/formats.h"

namespace hashbag::serving {
namespace {

constexpr std::array<std::string_view, 4> kNames = {"fp32", "fp16", "int8", "int4"};

struct Scalars {
  using Floats = float;
  using Words = uint32_t;
};

bool to_halves(std::span<const float> row, std::byte* out) {
  constexpr uint16_t kInfinite = 0x7C00;
  bool finite = true;
  for (size_t c = 0; c < row.size(); ++c) {
    const auto half = static_cast<uint16_t>(formats::Fp16::nearest<Scalars>(row[c]));
    finite &= (half & kInfinite) != kInfinite;
    std::memcpy(out + 2 * c, &half, 2);
  }
  return finite;
}

/// Spreads the levels evenly from the row's least value to its greatest. The codes are signed, so that a long
/// bag's sum of codes and its sum of biases do not grow apart only to cancel.
template <int kBits>
bool quantise(std::span<const float> row, std::byte* out) {
  constexpr int kTop = (1 << kBits) - 1;
  constexpr int kMiddle = 1 << (kBits - 1);
  float low = row[0];
  float high = row[0];
  bool numbers = true;
  for (const float value : row) {
    low = std::min(low, value);
    high = std::max(high, value);
    numbers &= !std::isnan(value);
  }
  if (!numbers || !std::isfinite(high - low)) return false;
  const float scale = (high - low) / kTop;
  const Scaling scaling{scale, low + scale * kMiddle};
  std::memcpy(out, &scaling, sizeof scaling);
  out += sizeof scaling;

  const float divisor = scale > 0 ? scale : 1;
  const auto code = [&](float value) {
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): it is never negative, and lround does not vectorise
    return (std::min(static_cast<int>((value - low) / divisor + 0.5F), kTop) - kMiddle) & kTop;
  };
  if constexpr (kBits == 8) {
    for (size_t c = 0; c < row.size(); ++c) out[c] = static_cast<std::byte>(code(row[c]));
  } else {
    for (size_t c = 0; c < row.size() / 2; ++c) {
      out[c] = static_cast<std::byte>(code(row[2 * c]) | code(row[2 * c + 1]) << 4);
    }
    if (row.size() % 2 != 0) out[row.size() / 2] = static_cast<std::byte>(code(row.back()));
  }
  return true;
}

}  // namespace

std::string_view name_of(Encoding encoding) { return kNames.at(static_cast<size_t>(encoding)); }

Encoding encoding_named(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) reject(R"(dtype must be "fp32", "fp16", "int8" or "int4", but is ")", name, '"');
  return static_cast<Encoding>(found - kNames.begin());
}

bool encode(Encoding encoding, std::span<const float> row, std::byte* out) {
  switch (encoding) {
    case Encoding::kFp16:
      return to_halves(row, out);
    case Encoding::kInt8:
      return quantise<8>(row, out);
    case Encoding::kInt4:
      return quantise<4>(row, out);
    default:
      std::memcpy(out, row.data(), row.size_bytes());
      return true;
  }
}

}  // namespace hashbag::serving
