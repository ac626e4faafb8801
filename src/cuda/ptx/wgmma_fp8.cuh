// Hopper's FP8 tensor cores.
#pragma once

#include "cuda/ptx/warpgroup.cuh"

namespace latens::ptx {

// d[64, 128] = a[64, 32] * b[128, 32]^T in E4M3, plus d if kAdd. The sum keeps only about 14 bits.
template <bool kAdd>
__device__ __forceinline__ void wgmma_e4m3(float (&d)[64], Matrix a, Matrix b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" LATENS_LIST64
               "}, %64, %65, %66, 1, 1;"
               : LATENS_D32(0), LATENS_D32(32)
               : "l"(a.bits()), "l"(b.bits()), "n"(int{kAdd}));
}

}  // namespace latens::ptx
