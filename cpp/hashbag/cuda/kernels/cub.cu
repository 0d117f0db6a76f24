// The scan and the sort, which are CUB's.
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_scan.cuh>

#include "hashbag/cuda/resident_kernels.h"
#include "hashbag/cuda/status.h"

namespace hashbag::cuda {
namespace {

struct SaturatingSum {
  HASHBAG_SHARED uint32_t operator()(uint32_t a, uint32_t b) const { return a + b < a ? UINT32_MAX : a + b; }
};

}  // namespace

void scan(cudaStream_t stream, void* workspace, size_t& bytes, uint32_t* values, uint32_t count) {
  must(cub::DeviceScan::ExclusiveScan(workspace, bytes, values, values, SaturatingSum{}, 0U, count, stream));
}

void sort_pairs(cudaStream_t stream, void* workspace, size_t& bytes, const PlanView& plan) {
  must(cub::DeviceRadixSort::SortPairs(workspace, bytes, plan.leaders, plan.sorted_leaders, plan.numbers,
                                       plan.sorted_numbers, plan.occurrences, 0,
                                       static_cast<int>(std::bit_width(plan.occurrences)), stream));
}

}  // namespace hashbag::cuda
