// What the GPUs' tiled GEMMs share: their workspace, the choice of split-K, and the kernels around them.
#pragma once

#include "problems/gemm/tiled_gemm.h"

namespace latens {

std::size_t tiled_workspace_size(const Gemm& gemm);
void multiply_tiled(const TiledKernel& kernel, const Gemm& gemm, void* workspace, Stream stream);

}  // namespace latens
