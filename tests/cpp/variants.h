// Runs a check on every kernel variant that this CPU can run.
#pragma once

#include <gtest/gtest.h>

#include "hashbag/cpu/kernels.h"
#include "hashbag/cpu/simd.h"

namespace hashbag {

namespace wide {
extern const Kernels kKernels;
}

template <typename Check>
void for_each_variant(const Check& check) {
  const Kernels& before = kernels();
  const auto run = [&] {
    SCOPED_TRACE(kernels().name);
    check();
  };
  for (const std::string& name : simd_variants()) {
    use_simd(name);
    run();
  }
  use_kernels(wide::kKernels);
  run();
  use_kernels(before);
}

}  // namespace hashbag
