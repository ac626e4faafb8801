// The Hadamard rotation of formats/hadamard.h, with a lane for each run.
#pragma once

#include "formats/hadamard.h"

namespace latens::common {

// The whole warp calls it. A block's `runs` lanes are neighbours, from a multiple of `runs` on.
__device__ __forceinline__ Run rotate_across_lanes(Run values, int runs) {
  values = hadamard::within_run(values, runs);
#pragma unroll 1
  for (int distance = 1; distance < runs; distance *= 2) {
    Run other;
#pragma unroll
    for (int i = 0; i < kRun; ++i) other.at[i] = __shfl_xor_sync(~0U, values.at[i], distance);
    values = hadamard::between_runs(values, other, (threadIdx.x & distance) != 0);
  }
  return values;
}

// hadamard::rotate, by one whole warp.
template <class Load, class Store>
__device__ __forceinline__ void rotate_in_warp(int dim, Load load, Store store) {
#pragma unroll 1
  for (int base = 0; base < dim; base += 32 * kRun) {
    const int first = base + static_cast<int>(threadIdx.x % 32) * kRun;
    const Run values = rotate_across_lanes(first < dim ? load(first) : Run{}, hadamard::block_runs(dim));
    if (first < dim) store(first, values);
  }
}

}  // namespace latens::common
