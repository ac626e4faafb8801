// Attention and block scores on Blackwell. This header needs no CUDA.
#pragma once

#include <span>

#include "problems/attention/kernel.h"
#include "problems/indexer/scoring.h"

namespace latens::sm100 {

std::span<const AttentionKernel> attention_kernels();

// Null where one of them takes the problem.
const char* why_not(const Problem& problem);

std::span<const ScoringKernel> scoring_kernels();

}  // namespace latens::sm100
