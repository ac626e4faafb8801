// A GEMM's sums in tensor memory: 128 features in its lanes, and tokens in its columns.
#pragma once

#include "cuda/common/gemm/epilogue.cuh"
#include "cuda/sm100/block.cuh"

namespace latens::sm100 {

inline constexpr int kFeatures = 128;
inline constexpr int kGroups = kFeatures / 4;

// A group's four features are eight lanes apart, so that one quad of the first warpgroup reads them all.
// This calls visit(tokens, their sums) until it has passed `count` tokens.
template <class Visit>
__device__ __forceinline__ void visit_sums(uint32_t columns, int warp, int first_token, int count,
                                           Visit visit) {
#pragma unroll 1
  for (int first = 0; first < count; first += 16) {
    float sums[2][8];
    int tokens[4];
    float4 fours[4];
    ptx::load_fragment(sums[0], ptx::in_quarter(columns + first, warp, 0));
    ptx::load_fragment(sums[1], ptx::in_quarter(columns + first, warp, 1));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      tokens[i] = first_token + first + common::held_token(i);
      fours[i] = common::held_sums(sums, i);
    }
    visit(tokens, fours);
    __syncwarp();
  }
}

}  // namespace latens::sm100
