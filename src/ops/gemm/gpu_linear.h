// Chooses the GPU kernels for a checked GEMM, lays out their workspace, and runs them.
#pragma once

#include "problems/gemm/gemm.h"

namespace latens {

enum class GemmKernel : uint8_t {
  kSkinny,
  kPortableTiled,
  kSm90Gemv,
  kSm90Fp8,
  kSm90Tiled,
  kSm100Native,
  kSm100Tiled,
};

// For a GPU with that many SMs.
GemmKernel choose_gemm(const Gemm& gemm, Backend backend, int sms);

std::size_t gpu_workspace_size(const Gemm& gemm);
void run_on_gpu(const Gemm& gemm, Backend backend, void* workspace, Stream stream);

}  // namespace latens
