// Scoring and top-k on the CPU. Arguments are already checked, and work is shared among OpenMP's threads.
#pragma once

#include "problems/attention/selected.h"
#include "problems/indexer/ranking.h"
#include "problems/indexer/scoring.h"

namespace latens::cpu {

std::span<const ScoringKernel> scoring_kernels();

void plan(const Scoring& scoring);
// Writes -inf in the columns that a token does not see.
void fill_unseen(const Scoring& scoring);
// Leaves the maximum of each `count` neighbouring heads' scores in the first of them.
void fold_heads(const Scoring& scoring, int count);
void topk(const Ranking& ranking);

// What each build of the scoring kernel offers.
struct ScoringBuild {
  int64_t (*room)(const Scoring&);  // the floats that a thread needs, for queries and decoded keys
  void (*score)(const Scoring&, const ScoringTask&, float* room);
};

void list_selected(const Problem& problem, const Selection& selection, const TokenBatch& batch);

}  // namespace latens::cpu
