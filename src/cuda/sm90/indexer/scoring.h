// Block scores for many query rows, on Hopper. This header needs no CUDA.
#pragma once

#include "problems/indexer/scoring.h"

namespace latens::sm90 {

const ScoringKernel& scoring_kernel();

}  // namespace latens::sm90
