// Chooses the GPU kernels for a checked product, lays out their workspace, and runs them.
#pragma once

#include "problems/gemm/gemm.h"

namespace latens {

std::size_t gpu_workspace_size(const Product& product);
void run_on_gpu(const Product& product, Backend backend, void* workspace, Stream stream);

}  // namespace latens
