#include "ops/indexer/selection.h"

#include "core/arena.h"
#include "cpu/selection.h"
#include "cuda/portable/indexer/selection.h"
#include "ops/attention/arguments.h"
#include "ops/cache/cache.h"
#include "ops/dispatch/kernel_log.h"
#include "ops/limits.h"

namespace latens {
namespace {

constexpr int kMaxHeads = 1 << 10;
constexpr int kMaxBlockSize = 1 << 16;
constexpr int kMaxSliceTokens = 1 << 19;  // so that a slice's rows, with any padding, fit in an int
// The scores that a selection holds at once. A GPU needs many rows to a slice, to reuse the keys.
constexpr int64_t kGpuSliceBytes = 1 << 30;
constexpr int64_t kCpuSliceBytes = 1 << 26;

bool on_cpu(const Checks& checks) { return checks.device().type == Device::Type::kCpu; }

Ranking ranking_for(const Checks& checks, int k, Keep keep) {
  checks.range("k", k, 1, kMaxK);
  checks.range("keep_first", keep.first, 0, k);
  checks.range("keep_last", keep.last, 0, k);
  checks.require(keep.first + keep.last <= k, "keep_first + keep_last must be at most k = ", k, ", got ",
                 keep.first, " + ", keep.last);
  return {.scores = {}, .out = {}, .k = k, .keep_first = keep.first, .keep_last = keep.last};
}

std::size_t scratch_size([[maybe_unused]] const Checks& checks, [[maybe_unused]] const Ranking& ranking) {
  if constexpr (kHasCuda) {
    if (!on_cpu(checks)) return portable::topk_scratch(ranking);
  }
  return 0;
}

void rank(const Target& target, const Ranking& ranking, [[maybe_unused]] void* scratch) {
  if (target.on_cpu()) {
    cpu::topk(ranking);
  } else if constexpr (kHasCuda) {
    portable::topk(ranking, scratch, target.stream());
  }
}

// Writes a slice's scores. `folded` heads become one; where it is 0, unseen columns get -inf instead.
void score(const Target& target, const ScoringKernel& kernel, const Scoring& scoring, int folded) {
  if (target.on_cpu()) {
    cpu::plan(scoring);
    kernel.run(scoring, nullptr);
    if (folded == 0) cpu::fill_unseen(scoring);
    if (folded > 1) cpu::fold_heads(scoring, folded);
  } else if constexpr (kHasCuda) {
    portable::plan(scoring, target.stream());
    if (scoring.max_tasks() > 0) kernel.run(scoring, target.stream());
    if (folded == 0) portable::fill_unseen(scoring, target.stream());
    if (folded > 1) portable::fold_heads(scoring, folded, target.stream());
  }
}

Rows checked_out(const Checks& checks, const Tensor& out, DTypes dtypes, const std::vector<int64_t>& shape) {
  if (shape.size() == 2) {
    checks.output("out", out, dtypes, {shape[0], shape[1]});
  } else {
    checks.output("out", out, dtypes, {shape[0], shape[1], shape[2]});
  }
  return rows_of(out);
}

void require_room(const Checks& checks, Workspace workspace, std::size_t bytes) {
  if (bytes > 0) check_workspace(checks, workspace, bytes);
}

std::optional<Choice> choice_of(std::optional<int> k) { return k ? std::optional(Choice{*k}) : std::nullopt; }

}  // namespace

TopK::TopK(const Tensor& scores, int k, const Tensor& lengths, Keep keep)
    : checks_("topk", "scores", scores.device),
      lengths_(lengths),
      has_heads_(scores.rank > 2),
      ranking_(ranking_for(checks_, k, keep)) {
  if (has_heads_) {
    checks_.input("scores", scores, kFloat32Only, {"T", "H", "n"});
  } else {
    checks_.input("scores", scores, kFloat32Only, {"T", "n"});
  }
  const int64_t heads = has_heads_ ? scores.shape[1] : 1;
  const int64_t columns = scores.shape[has_heads_ ? 2 : 1];
  checks_.range("H of scores", heads, 0, limits::kCount);
  checks_.range("T of scores", scores.shape[0], 0, limits::kCount / std::max<int64_t>(heads, 1));
  checks_.range("n of scores", columns, 0, limits::kCount);
  if (lengths) checks_.input("lengths", lengths, kInt32Only, {scores.shape[0]});
  ranking_.scores = rows_of(scores);
  ranking_.lengths = lengths ? static_cast<const int*>(lengths.data) : nullptr;
  ranking_.tokens = static_cast<int>(scores.shape[0]);
  ranking_.heads = static_cast<int>(heads);
  ranking_.columns = static_cast<int>(columns);
}

std::vector<int64_t> TopK::shape() const {
  if (has_heads_) return {ranking_.tokens, ranking_.heads, ranking_.k};
  return {ranking_.tokens, ranking_.k};
}

std::size_t TopK::workspace_size() const { return scratch_size(checks_, ranking_); }

void TopK::run(const Tensor& out, Workspace workspace, Stream stream) const {
  Ranking ranking = ranking_;
  ranking.out = checked_out(checks_, out, kInt32Only, shape());
  require_room(checks_, workspace, workspace_size());
  const Target target(checks_, stream);
  if (lengths_ && target.checks_indices()) {
    const HostIndices lengths = target.on_host(lengths_);
    for (int token = 0; token < ranking.tokens; ++token) {
      checks_.range({"lengths", token}, lengths.at(token), 0, ranking.columns);
    }
  }
  if (ranking.tokens > 0 && ranking.heads > 0) rank(target, ranking, workspace.data);
}

Indexing::Indexing(const BlockIndexer& indexer, const Batch& batch, const std::optional<Choice>& choice)
    : checks_(checks_for(choice ? "select_blocks" : "block_scores", indexer.cache, "index_cache")),
      batch_(batch),
      backend_(indexer.backend) {
  checks_.range("block_size", indexer.block_size, 1, kMaxBlockSize);
  scoring_.block = Divisor(indexer.block_size);
  take_operands(indexer.q, indexer.cache);
  take_choice(choice);
}

Indexing::Indexing(const TokenIndexer& indexer, const Batch& batch, const std::optional<Choice>& choice)
    : checks_(checks_for(choice ? "select_tokens" : "token_scores", indexer.cache, "index_cache")),
      batch_(batch),
      backend_(indexer.backend) {
  scoring_.sums_heads = true;
  take_operands(indexer.q, indexer.cache);
  checks_.require(scoring_.cache.heads == 1, "index_cache must have 1 as its kv_heads, got ",
                  scoring_.cache.heads);
  checks_.input("weights", indexer.weights, kFloatTypes, {scoring_.tokens, scoring_.group});
  scoring_.weights = rows_of(indexer.weights);
  take_choice(choice);
}

void Indexing::take_operands(const Tensor& q, const KVCache& keys) {
  checks_.option("backend", backend_);
  CacheView& cache = scoring_.cache = view_of(checks_, keys);
  checks_.require(!keys.transform.scales, "index_cache must have no transform, got one");
  cache.b = {};  // no value is read
  scoring_.runs = Runs(cache, cache.page_size);
  checks_.input("index_q", q, query_types(checks_, cache.format()), {"T", "H", cache.a.dim});
  const int64_t heads = q.shape[1];
  checks_.range("H of index_q", heads, 1, kMaxHeads);
  checks_.require(heads % cache.heads == 0, "index_q must have a multiple of index_cache's ", cache.heads,
                  " kv_heads as its heads, got ", heads);
  checks_.range("T of index_q", q.shape[0], 0, limits::kCount / heads);
  scoring_.q = rows_of(q);
  scoring_.tokens = static_cast<int>(q.shape[0]);
  scoring_.group = static_cast<int>(heads) / cache.heads;

  checks_.require(!batch_.kv_starts, "kv_starts must be left out, as an index cache has pages, got a tensor");
  const int requests = scoring_.requests = check_shapes(checks_, batch_);
  const int64_t capacity = batch_.page_table.shape[1] * cache.page_size;
  checks_.range("max_pages * page_size", capacity, 0, limits::kCount / 2);
  scoring_.max_keys = static_cast<int>(capacity);
  scoring_.columns = ceil_div(scoring_.max_keys, scoring_.block.value);
  scoring_.pages = {static_cast<const int*>(batch_.page_table.data),
                    byte_stride(batch_.page_table, 0) / size_of(DType::kInt32)};
  scoring_.kv_lens = static_cast<const int*>(batch_.kv_lens.data);
  if (batch_.query_starts) {
    scoring_.query_starts = static_cast<const int*>(batch_.query_starts.data);
    return;
  }
  scoring_.tokens_per_request = requests > 0 ? scoring_.tokens / requests : 0;
  checks_.require(scoring_.tokens_per_request * requests == scoring_.tokens,
                  "without query_starts, index_q must have a multiple of the ", requests,
                  " requests as its tokens, got ", scoring_.tokens);
}

void Indexing::take_choice(const std::optional<Choice>& choice) {
  slice_tokens_ = std::min(scoring_.tokens, kMaxSliceTokens);
  if (!choice) return;
  const int heads = scoring_.out_heads();
  const int groups = choice->groups.value_or(heads);
  checks_.require(groups > 0 && heads % groups == 0, "groups must be a positive divisor of index_q's ", heads,
                  " heads, got ", groups);
  Ranking& ranking = ranking_.emplace(ranking_for(checks_, choice->k, choice->keep));
  const int64_t token_bytes = std::max<int64_t>(int64_t{heads} * scoring_.columns * sizeof(float), 1);
  const int64_t fitting = (on_cpu(checks_) ? kCpuSliceBytes : kGpuSliceBytes) / token_bytes;
  ranking.tokens = slice_tokens_ =
      static_cast<int>(std::min<int64_t>(slice_tokens_, std::max<int64_t>(fitting, 1)));
  ranking.heads = groups;
  ranking.columns = scoring_.columns;
}

std::vector<int64_t> Indexing::shape() const {
  const int last = ranking_ ? ranking_->k : scoring_.columns;
  if (scoring_.sums_heads) return {scoring_.tokens, last};
  return {scoring_.tokens, ranking_ ? ranking_->heads : scoring_.out_heads(), last};
}

std::size_t Indexing::lay_out(void* base, Scoring& scoring, std::byte*& scratch) const {
  Arena arena(base);
  scoring.lengths = arena.take<int>(slice_tokens_);
  scoring.stretch = arena.take<int>(1);
  scoring.first_tasks = arena.take<int64_t>(scoring.requests + 1);
  if (ranking_) {
    const int64_t row_bytes = scoring.columns * int64_t{sizeof(float)};
    const int64_t token_bytes = row_bytes * scoring.out_heads();
    scoring.out = {arena.take<std::byte>(slice_tokens_ * token_bytes), token_bytes, row_bytes};
    scratch = arena.take<std::byte>(static_cast<int64_t>(scratch_size(checks_, *ranking_)));
  }
  return arena.used();
}

std::size_t Indexing::workspace_size() const {
  Scoring scoring = scoring_;
  std::byte* scratch = nullptr;
  return lay_out(nullptr, scoring, scratch);
}

const ScoringKernel& Indexing::choose_kernel(const Target& target) const {
  const Backend backend = target.resolve(backend_, scoring_);
  const std::span table = scoring_kernels_of(backend);
  const int heads = scoring_.group * scoring_.cache.heads;
  const ScoringKernel* kernel = latens::choose_kernel(table, scoring_.group, scoring_);
  if (kernel == nullptr) {
    checks_.fail(Error::Kind::kValue, "backend ", backend, " cannot score ", heads,
                 " heads on an index_cache of format ", scoring_.cache.format(), " and head_dim ",
                 scoring_.cache.a.dim, " with block_size ", scoring_.block.value, ": ",
                 table.back().why_not(scoring_));
  }
  log_kernel(kernel->name, checks_.operation(), " of ", scoring_.tokens, " tokens and ", heads, " heads on ",
             scoring_.cache.format(), " keys of ", scoring_.cache.a.dim);
  return *kernel;
}

void Indexing::run(const Tensor& out, Workspace workspace, Stream stream) const {
  Rows result = checked_out(checks_, out, ranking_ ? kInt32Only : kFloat32Only, shape());
  require_room(checks_, workspace, workspace_size());
  const Target target(checks_, stream);
  const ScoringKernel& kernel = choose_kernel(target);
  Scoring scoring = scoring_;
  if (target.checks_indices()) {
    const Step step{.requests = scoring.requests,
                    .tokens_per_request = scoring.tokens_per_request,
                    .tokens = scoring.tokens,
                    .max_keys = scoring.max_keys};
    check_indices(checks_, target, batch_, step, scoring.cache, scoring.tokens);
    target.check_scales(scoring.cache);
  }
  std::byte* scratch = nullptr;
  lay_out(workspace.data, scoring, scratch);
  while (scoring.slice_end < scoring.tokens) {
    result.data = result.at(scoring.slice_tokens(), 0);
    scoring.slice_begin = scoring.slice_end;
    scoring.slice_end = std::min(scoring.slice_begin + slice_tokens_, scoring.tokens);
    scoring.tiling = kernel.tiling(scoring);
    scoring.by_group = Divisor(scoring.tiling.token_rows);
    if (!ranking_) {
      scoring.out = result;
      score(target, kernel, scoring, 0);
      continue;
    }
    Ranking ranking = *ranking_;
    const int folded = scoring.out_heads() / ranking.heads;
    score(target, kernel, scoring, folded);
    ranking.scores = scoring.out;
    ranking.scores.head_stride *= folded;
    ranking.out = result;
    ranking.lengths = scoring.lengths;
    ranking.tokens = scoring.slice_tokens();
    rank(target, ranking, scratch);
  }
}

std::size_t workspace_size(const BlockIndexer& indexer, const Batch& batch, std::optional<int> k) {
  return Indexing(indexer, batch, choice_of(k)).workspace_size();
}

std::size_t workspace_size(const TokenIndexer& indexer, const Batch& batch, std::optional<int> k) {
  return Indexing(indexer, batch, choice_of(k)).workspace_size();
}

std::size_t workspace_size(const Tensor& scores, int k) { return TopK(scores, k, {}, {}).workspace_size(); }

void block_scores(const BlockIndexer& indexer, const Batch& batch, const Tensor& out, Workspace workspace,
                  Stream stream) {
  Indexing(indexer, batch, {}).run(out, workspace, stream);
}

void token_scores(const TokenIndexer& indexer, const Batch& batch, const Tensor& out, Workspace workspace,
                  Stream stream) {
  Indexing(indexer, batch, {}).run(out, workspace, stream);
}

void topk(const Tensor& scores, int k, const Tensor& lengths, Keep keep, const Tensor& out,
          Workspace workspace, Stream stream) {
  TopK(scores, k, lengths, keep).run(out, workspace, stream);
}

void select_blocks(const BlockIndexer& indexer, const Batch& batch, int k, int groups, Keep keep,
                   const Tensor& out, Workspace workspace, Stream stream) {
  Indexing(indexer, batch, Choice{k, groups, keep}).run(out, workspace, stream);
}

void select_tokens(const TokenIndexer& indexer, const Batch& batch, int k, const Tensor& out,
                   Workspace workspace, Stream stream) {
  Indexing(indexer, batch, Choice{k}).run(out, workspace, stream);
}

}  // namespace latens
