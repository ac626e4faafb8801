// griddepcontrol: programmatic dependent launch.
#pragma once

#include "core/common.h"

namespace latens::ptx {

// The two halves of Launch::pdl. Before sm_90, kernels do not overlap.
__device__ __forceinline__ void wait_for_prior_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace latens::ptx
