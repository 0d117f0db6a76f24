// Compiled but never run: checks that nvcc accepts the code in core/ as device code.
#include "hashbag/core/formats.h"
#include "hashbag/core/index_view.h"
#include "hashbag/core/initial.h"
#include "hashbag/core/rules.h"

namespace hashbag {

struct DeviceMath {
  using Floats = float;
  using Words = uint32_t;
  static __host__ __device__ float to_floats(uint32_t word) { return static_cast<float>(word); }
  static __host__ __device__ float sqrt(float x) { return sqrtf(x); }
};

template <typename Rule>
__global__ void use_rules(IndexView index, InitialValues initial, Coefficients c, Bags bags, const Id* ids,
                          float* state, float* weights) {
  const Id id = fold(ids[bags.begin(blockIdx.x)], 1000);
  uint32_t bucket = index.home(id);
  const Row row = index.search(id, bucket);
  const float value = initial.at<DeviceMath>(initial.row_key(id), threadIdx.x);
  float factor = 0;
  if constexpr (Rule::kPerRow > 0) {
    factor = Rule::template row_factor<DeviceMath>(c, value, state[rules::state_width(Rule{}, 1) - 1]);
  }
  const uint32_t noise = RoundingNoise::of(c.rounding_key, id).at(threadIdx.x);
  const float updated = rules::updated<Rule, DeviceMath>(c, weights[row], value, state, factor);
  weights[row] = formats::Fp16::widen<DeviceMath>(formats::Fp16::stochastic<DeviceMath>(updated, noise)) +
                 formats::Bf16::widen<DeviceMath>(formats::Bf16::nearest<DeviceMath>(updated));
}

const void* const kInstances[] = {
    reinterpret_cast<const void*>(use_rules<rules::Sgd>),
    reinterpret_cast<const void*>(use_rules<rules::Adagrad>),
    reinterpret_cast<const void*>(use_rules<rules::RowwiseAdagrad>),
    reinterpret_cast<const void*>(use_rules<rules::Adam>),
    reinterpret_cast<const void*>(use_rules<rules::RowwiseAdam>),
};

const void* instance(int i) { return kInstances[i]; }

}  // namespace hashbag
