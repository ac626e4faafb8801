// The parts of the Hopper kernel table. Each is a file of its own, so that they build side by side.
#pragma once

#include <string>
#include <vector>

#include "problems/attention/kernel.h"

namespace latens::sm90 {

inline constexpr int kLatent = 512;
inline constexpr int kRope = 64;

// Expanded MLA is the one per-head shape whose values are shorter than its keys.
constexpr int value_dim_for(int key_dim) { return key_dim == 192 ? 128 : key_dim; }

// Copies move `bytes` at a time, and a tensor map's strides are unsigned and have 40 bits.
bool is_copyable(const CacheView& cache, const Paged& rows, int bytes);

// `dim` is kLatent for MLA, and otherwise a head's key dimension.
bool takes(const Problem& problem, Format format, int dim);
std::string kernel_name(const char* family, Format format, int dim, int rows);

std::vector<AttentionKernel> decode_mla_kernels();
std::vector<AttentionKernel> mla_kernels();
std::vector<AttentionKernel> per_head_16_bit_kernels();
std::vector<AttentionKernel> per_head_quantized_kernels();
std::vector<AttentionKernel> prefill_16_bit_kernels();
std::vector<AttentionKernel> prefill_quantized_kernels();
std::vector<AttentionKernel> prefill_fp8_query_kernels();

}  // namespace latens::sm90
