// Chooses among the kernel variants: "avx512", "avx2" and "portable".
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace hashbag {

/// The variants that this CPU runs, widest first.
std::vector<std::string> simd_variants();

/// The name of the variant in use.
std::string simd();

/// Switches variant for the whole process. Throws std::invalid_argument for one that this CPU does not run.
void use_simd(std::string_view name);

}  // namespace hashbag
