// Scoring and top-k on sm_80 and later. This header needs no CUDA, and cpu/selection.h says what each does.
#pragma once

#include "problems/indexer/ranking.h"
#include "problems/indexer/scoring.h"

namespace latens::portable {

std::span<const ScoringKernel> scoring_kernels();

void plan(const Scoring& scoring, Stream stream);
void fill_unseen(const Scoring& scoring, Stream stream);
void fold_heads(const Scoring& scoring, int count, Stream stream);

// The bytes of scratch that `topk` needs. They do not fall as the rows grow in number.
std::size_t topk_scratch(const Ranking& ranking);
void topk(const Ranking& ranking, void* scratch, Stream stream);

}  // namespace latens::portable
