// Turns a row of floats into its stored form.
#pragma once

#include <span>
#include <string_view>

#include "hashbag/core/frozen.h"

namespace hashbag::serving {

/// "fp32", "fp16", "int8" or "int4".
std::string_view name_of(Encoding encoding);

/// Throws std::invalid_argument for any other name.
Encoding encoding_named(std::string_view name);

/// Writes `row_bytes` bytes. Returns false if the encoding cannot hold the values: only fp32 takes those that
/// are not finite.
bool encode(Encoding encoding, std::span<const float> row, std::byte* out);

}  // namespace hashbag::serving
