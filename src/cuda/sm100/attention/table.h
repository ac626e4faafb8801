// The parts of the Blackwell kernel table. Each is a file of its own, so that they build side by side.
#pragma once

#include <vector>

#include "cuda/common/attention/cache_kind.h"
#include "problems/attention/kernel.h"

namespace latens::sm100 {

std::vector<AttentionKernel> mla_16_bit_kernels();
std::vector<AttentionKernel> mla_quantized_kernels();
std::vector<AttentionKernel> per_head_16_bit_kernels();
std::vector<AttentionKernel> per_head_quantized_kernels();

}  // namespace latens::sm100
