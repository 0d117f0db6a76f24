// One variant's table of kernels. The build compiles this file once for each instruction set.
#include "hashbag/cpu/kernels.h"
#include "hashbag/cpu/kernels/find.h"
#include "hashbag/cpu/kernels/frozen.h"
#include "hashbag/cpu/kernels/pool.h"
#include "hashbag/cpu/kernels/update.h"

namespace hashbag::HASHBAG_VARIANT {

extern const Kernels kKernels;
const Kernels kKernels = {
    .name = HASHBAG_VARIANT_NAME,
    .find = find,
    .pool = pool,
    .pool_precisely = pool_precisely,
    .weight_gradients = weight_gradients,
    .pack = pack,
    .initialize = initialize,
    .scatter = scatter,
    .update = update,
    .squared_norm = squared_norm,
    .pool_frozen = pool_frozen,
};

}  // namespace hashbag::HASHBAG_VARIANT
