// Marks the functions that host code, every CPU kernel variant and GPU code share.
#pragma once

// Inlining is forced because the CPU kernels are compiled once per instruction set: of a function left out
// of line, the linker may keep the AVX-512 copy for every caller.
#ifdef __CUDACC__
#define HASHBAG_SHARED __host__ __device__ __forceinline__
#else
#define HASHBAG_SHARED inline __attribute__((always_inline))
#endif
