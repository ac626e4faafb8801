// Chooses the GPU kernels for a checked GEMM, lays out their workspace, and runs them.
#pragma once

#include "problems/gemm/gemm.h"

namespace latens {

std::size_t gpu_workspace_size(const Gemm& gemm);
void run_on_gpu(const Gemm& gemm, Backend backend, void* workspace, Stream stream);

}  // namespace latens
