// Block scores for many query rows, on Hopper. This header needs no CUDA.
#pragma once

#include "problems/indexer/scoring.h"

namespace latens::sm90 {

std::span<const ScoringKernel> scoring_kernels();

}  // namespace latens::sm90
