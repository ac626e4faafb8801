// Chooses the keys that sparse attention reads. docs/selection.md defines the scores and the ranking.
#pragma once

#include <latens/attention.h>

#include <cstddef>
#include <optional>

namespace latens {

// Scores a block by the largest dot product with one of its causally visible keys.
struct BlockIndexer {
  Tensor q;  // [T, H, dim]
  KVCache cache;
  int block_size = 128;
  Backend backend = Backend::kAuto;
};

// Scores a causally visible key by the sum over heads of weight * relu(dot product).
struct TokenIndexer {
  Tensor q;        // [T, H, dim]
  Tensor weights;  // [T, H]
  KVCache cache;   // with one KV head
  Backend backend = Backend::kAuto;
};

// How many of a row's first and last entries are taken whatever their scores. They count toward k.
struct Keep {
  int first = 0;
  int last = 0;
};

// What the functions below need: with `k` for a selection, and without it for scores.
LATENS_API std::size_t workspace_size(const BlockIndexer& indexer, const Batch& batch,
                                      std::optional<int> k = {});
LATENS_API std::size_t workspace_size(const TokenIndexer& indexer, const Batch& batch,
                                      std::optional<int> k = {});
LATENS_API std::size_t workspace_size(const Tensor& scores, int k);

// `out` is float32 [T, H, blocks] or [T, positions]. Its last axis spans the page table's capacity.
LATENS_API void block_scores(const BlockIndexer& indexer, const Batch& batch, const Tensor& out,
                             Workspace workspace, Stream stream = nullptr);
LATENS_API void token_scores(const TokenIndexer& indexer, const Batch& batch, const Tensor& out,
                             Workspace workspace, Stream stream = nullptr);

// `scores` is float32 [T, n] or [T, H, n], and `out` is int32 with k in place of n: the indices of each row's
// largest, ascending and padded with -1. `lengths` is int32 [T], or is left out.
LATENS_API void topk(const Tensor& scores, int k, const Tensor& lengths, Keep keep, const Tensor& out,
                     Workspace workspace, Stream stream = nullptr);

// Scores and topk in bounded memory. `out` is int32 [T, groups, k] or [T, k].
LATENS_API void select_blocks(const BlockIndexer& indexer, const Batch& batch, int k, int groups, Keep keep,
                              const Tensor& out, Workspace workspace, Stream stream = nullptr);
LATENS_API void select_tokens(const TokenIndexer& indexer, const Batch& batch, int k, const Tensor& out,
                              Workspace workspace, Stream stream = nullptr);

}  // namespace latens
