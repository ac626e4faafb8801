// The parts of the Hopper kernel table. Each is a file of its own, so that they build side by side.
#pragma once

#include <vector>

#include "cuda/common/attention/cache_kind.h"
#include "problems/attention/kernel.h"

namespace latens::sm90 {

std::vector<AttentionKernel> decode_mla_kernels();
std::vector<AttentionKernel> decode_other_latent_kernels();
std::vector<AttentionKernel> decode_other_head_kernels();
std::vector<AttentionKernel> fp8_decode_other_kernels();
std::vector<AttentionKernel> fp8_decode_mla_kernels();
std::vector<AttentionKernel> fp8_decode_per_head_kernels();
std::vector<AttentionKernel> mla_kernels();
std::vector<AttentionKernel> mla_no_rope_kernels();
std::vector<AttentionKernel> per_head_16_bit_kernels();
std::vector<AttentionKernel> per_head_quantized_kernels();
std::vector<AttentionKernel> prefill_16_bit_kernels();
std::vector<AttentionKernel> prefill_quantized_kernels();
std::vector<AttentionKernel> prefill_fp8_kernels();

}  // namespace latens::sm90
