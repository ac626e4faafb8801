// The Hopper backend. This header needs no CUDA.
#pragma once

#include <span>

#include "problems/attention/kernel.h"
#include "problems/attention/kv_major.h"

namespace latens::sm90 {

// Why no kernel here takes the problem, or null if one does.
const char* why_not(const Problem& problem);

std::span<const AttentionKernel> attention_kernels();
const KvMajorKernel& sparse_prefill_kernel();

}  // namespace latens::sm90
