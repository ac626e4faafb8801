// The Hadamard rotation of formats/hadamard.h, across a warp.
#pragma once

#include "cuda/common/pairs.cuh"
#include "cuda/ptx/mma.cuh"
#include "formats/hadamard.h"

namespace latens::common {

// The whole warp calls it. A lane has kCount values of a run, kStep apart. A block's lanes are neighbours,
// from a multiple of their number on.
template <int kStep = 1, int kCount>
__device__ __forceinline__ Pack<float, kCount> rotate_across_lanes(Pack<float, kCount> values, int runs) {
  const auto between_lanes = [&](int distance) {
#pragma unroll
    for (float& value : values.at)
      value = __shfl_xor_sync(~0U, value, distance) + ((threadIdx.x & distance) != 0 ? -value : value);
  };
#pragma unroll
  for (int distance = 1; distance < kRun; distance *= 2) {
    if (distance < kStep || distance >= kStep * kCount) {
      between_lanes(distance < kStep ? distance : distance / kCount);
      continue;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & distance / kStep) != 0) continue;
      const float high = values.at[i + distance / kStep];
      values.at[i + distance / kStep] = values.at[i] - high;
      values.at[i] += high;
    }
  }
#pragma unroll
  for (float& value : values.at) value = rounded_product(value, hadamard::normalizer(runs));
#pragma unroll 1
  for (int distance = 1; distance < runs; distance *= 2) between_lanes(distance * (kRun / kCount));
  return values;
}

// A lane's pair of an 8 x 8 Hadamard matrix, as an operand of mma.sync.
template <DType kType>
__device__ __forceinline__ uint32_t hadamard_fragment(int lane) {
  const float sign = __popc(lane / 8 & lane) % 2 == 0 ? 1 : -1;
  return pack<kType>(sign, lane / 4 % 2 == 0 ? sign : -sign);
}

// A block of 128 on the tensor cores, not normalized, and rounded to kType twice. Lane i has values 4 i to
// 4 i + 3. As 8 runs of 16, they are multiplied by one Hadamard matrix from each side, and each product
// transposes them. Zeros in the upper lanes give a block of 64, in both halves.
template <DType kType>
__device__ __forceinline__ void rotate_by_mma(float (&values)[4], int lane) {
  const uint32_t eight = hadamard_fragment<kType>(lane);
  float between[4] = {};
  ptx::mma_16x8x16<kType>(between, {eight, eight, eight, eight ^ 0x80008000},
                          pack<kType>(values[0], values[1]), pack<kType>(values[2], values[3]));
  for (float& value : values) value = 0;
  ptx::mma_16x8x16<kType>(values, {eight, 0, 0, eight}, pack<kType>(between[0], between[1]),
                          pack<kType>(between[2], between[3]));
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
