// Hashes whose values decide results, such as a row's initial value. They must never change.
#pragma once

#include <cstdint>
#include <string_view>

#include "hashbag/core/portable.h"

namespace hashbag {

/// 2^64 divided by the golden ratio.
inline constexpr uint64_t kGolden = 0x9E3779B97F4A7C15;

/// A bijection in which every input bit affects every output bit (the SplitMix64 finaliser's constants).
HASHBAG_SHARED constexpr uint64_t mix64(uint64_t x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
  return x ^ (x >> 31);
}

/// Hashes text eight bytes at a time, with the same value on every platform.
constexpr uint64_t hash_text(std::string_view text, uint64_t seed = 0) {
  uint64_t hash = mix64(mix64(seed) + kGolden * (text.size() + 1));
  for (size_t begin = 0; begin < text.size(); begin += 8) {
    uint64_t word = 0;
    for (size_t i = 0; i < 8 && begin + i < text.size(); ++i) {
      word |= uint64_t{static_cast<unsigned char>(text[begin + i])} << (8 * i);
    }
    hash = mix64(hash ^ word);
  }
  return hash;
}

}  // namespace hashbag
