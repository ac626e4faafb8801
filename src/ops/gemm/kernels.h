// Each backend's table of GEMM kernels.
#pragma once

#include <latens/attention.h>

#include "problems/gemm/gemm.h"
#include "problems/kernel_table.h"

namespace latens {

struct GemmKernel {
  const char* name;
  int tile_rows;
  bool (*supports)(const Gemm&, int sms);
  void (*run)(const Gemm&, void* workspace, Stream);
};

std::span<const GemmKernel> gemm_kernels_of(Backend backend);

// Enough for whichever kernel a GPU chooses.
std::size_t gpu_workspace_size(const Gemm& gemm);

}  // namespace latens
