// Checked calls of the selection API. Each knows its result's shape and its workspace before it runs.
#pragma once

#include <latens/selection.h>

#include <vector>

#include "ops/dispatch/target.h"
#include "problems/indexer/ranking.h"
#include "problems/indexer/scoring.h"

namespace latens {

class TopK {
 public:
  TopK(const Tensor& scores, int k, const Tensor& lengths, Keep keep);

  [[nodiscard]] std::vector<int64_t> shape() const;
  [[nodiscard]] std::size_t workspace_size() const;
  void run(const Tensor& out, Workspace workspace, Stream stream) const;

 private:
  Checks checks_;
  Tensor lengths_;
  bool has_heads_;
  Ranking ranking_;
};

// What turns scores into a selection.
struct Choice {
  int k = 0;
  std::optional<int> groups{};
  Keep keep{};
};

// An indexer's scores or, given a choice, its selection.
class Indexing {
 public:
  Indexing(const BlockIndexer& indexer, const Batch& batch, const std::optional<Choice>& choice);
  Indexing(const TokenIndexer& indexer, const Batch& batch, const std::optional<Choice>& choice);

  [[nodiscard]] std::vector<int64_t> shape() const;
  [[nodiscard]] std::size_t workspace_size() const;
  void run(const Tensor& out, Workspace workspace, Stream stream) const;

 private:
  void take_operands(const Tensor& q, const KVCache& keys);
  void take_choice(const std::optional<Choice>& choice);
  [[nodiscard]] const ScoringKernel& choose_kernel(const Target& target) const;
  // Returns the bytes used, of which the last are `topk`'s scratch.
  std::size_t lay_out(void* base, Scoring& scoring, std::byte*& scratch) const;

  Checks checks_;
  Batch batch_;
  Backend backend_;
  Scoring scoring_;
  std::optional<Ranking> ranking_;  // of a whole slice
  int slice_tokens_ = 0;
};

}  // namespace latens
