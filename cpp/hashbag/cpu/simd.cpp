#include "hashbag/cpu/simd.h"

#ifdef HASHBAG_X86_VARIANTS
#include <cpuid.h>
#endif

#include <atomic>
#include <cstdlib>

#include "hashbag/core/errors.h"
#include "hashbag/cpu/kernels.h"

namespace hashbag {

namespace portable {
extern const Kernels kKernels;
}
#ifdef HASHBAG_X86_VARIANTS
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}
#endif

namespace {

#ifdef HASHBAG_X86_VARIANTS
/// Clang before 19 has no name for it in __builtin_cpu_supports.
bool has_f16c() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_F16C) != 0;
}
#endif

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> variants;
#ifdef HASHBAG_X86_VARIANTS
  // These lists match the variants' compiler flags.
  if (__builtin_cpu_supports("avx2") && has_f16c() && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl")) {
      variants.push_back(&avx512::kKernels);
    }
    variants.push_back(&avx2::kKernels);
  }
#endif
  variants.push_back(&portable::kKernels);
  return variants;
}

const Kernels* named(std::string_view name) {
  for (const Kernels* variant : runnable()) {
    if (name == variant->name) return variant;
  }
  reject("HASHBAG_SIMD: this CPU has no variant \"", name, "\"; it runs ", quote_all(simd_variants()));
}

std::atomic<const Kernels*>& chosen() {
  static std::atomic<const Kernels*> variant = [] {
    const char* forced = std::getenv("HASHBAG_SIMD");
    return forced != nullptr && *forced != '\0' ? named(forced) : runnable().front();
  }();
  return variant;
}

}  // namespace

const Kernels& kernels() { return *chosen().load(std::memory_order_relaxed); }

std::vector<std::string> simd_variants() {
  std::vector<std::string> names;
  for (const Kernels* variant : runnable()) names.emplace_back(variant->name);
  return names;
}

std::string simd() { return kernels().name; }

void use_kernels(const Kernels& variant) { chosen() = &variant; }

void use_simd(std::string_view name) { use_kernels(*named(name)); }

}  // namespace hashbag
