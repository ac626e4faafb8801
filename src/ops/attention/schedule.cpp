#include "ops/attention/schedule.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "cuda/device.h"
#include "ops/attention/scratch.h"
#include "ops/attention/transformed.h"
#include "ops/cache/cache.h"
#include "ops/cache/transform.h"
#include "ops/limits.h"

namespace latens {
namespace {

// Planning needs neither of these.
void require_runnable(const Checks& checks, const Operands& operands) {
  checks.require(operands.scale.has_value(), "scale must be a number, got none");
  if (!operands.out) checks.fail(Error::Kind::kType, "out must be a tensor, got none");
}

int max_keys_of(const Batch& batch, const CacheView& cache) {
  if (cache.unpaged) return cache.a.codes.data != nullptr ? cache.page_size : 0;
  return static_cast<int>(std::min(batch.page_table.shape[1] * cache.page_size, limits::kCount));
}

int64_t key_bytes(const CacheView& cache) {
  return int64_t{cache.heads} * (code_bytes(cache.a) + code_bytes(cache.b));
}

int columns_of(const Batch& batch) {
  return batch.kv_starts ? 0 : static_cast<int>(batch.page_table.shape[1]);
}

PageTable table_of(const Batch& batch) {
  const auto* kv_starts = static_cast<const int*>(batch.kv_starts.data);
  if (batch.kv_starts) return {kv_starts, 0, kv_starts};
  return {static_cast<const int*>(batch.page_table.data),
          byte_stride(batch.page_table, 0) / int64_t{sizeof(int)}};
}

Checks checks_once(const Operands& operands, const Batch& batch) {
  return batch.kv_starts ? checks_for("varlen_attention", operands.cache, "k")
                         : checks_for("attention", operands.cache);
}

float* max_logits_of(const Checks& checks, const Dialect& dialect, const Problem& problem) {
  if (!dialect.max_logits) return nullptr;
  const int64_t heads = int64_t{problem.group} * problem.cache.heads;
  checks.output("max_logits", dialect.max_logits, kFloat32Only, {problem.tokens, heads});
  checks.require(byte_stride(dialect.max_logits, 0) == heads * int64_t{sizeof(float)},
                 "max_logits must be contiguous");
  return static_cast<float*>(dialect.max_logits.data);
}

// A plan outlives its batch, and keeps no copy of kv_starts.
void require_pages(const Checks& checks, const Batch& batch) {
  checks.require(!batch.kv_starts, "kv_starts must be left out of a plan, got a tensor");
}

}  // namespace

Schedule::Schedule(Use use, const Operands& operands, const Batch& batch, const PlanOptions& options,
                   Stream stream)
    : use_(use) {
  const Checks checks = use == Use::kOnce ? checks_once(operands, batch) : checks_for("plan", operands.cache);
  device_ = checks.device();
  if (use == Use::kPlan) require_pages(checks, batch);
  planned_ = problem_of(checks, operands, static_cast<bool>(batch.kv_starts));
  planned_cache_ = transformed_view_of(checks, operands.cache, planned_.cache);
  const int requests = check_shapes(checks, batch);
  check_options(checks, options, requests);
  checks.require(!options.fp8_products || traits_of(planned_.cache.format()).has_global_scale,
                 "fp8_products needs a cache of format fp8 or nvfp4, got ", planned_.cache.format());
  planned_.fp8_products |= options.fp8_products;
  checks.require(!batch.kv_starts || options.shard.world == 1,
                 "shard needs kv_lens, which count the other ranks' keys too, got kv_starts");

  largest_.requests = requests;
  largest_.tokens = planned_.tokens;
  largest_.tokens_per_request = ceil_div(planned_.tokens, std::max(requests, 1));
  largest_.max_keys = max_keys_of(batch, planned_.cache);
  largest_.group = planned_.group;
  largest_.mask = planned_.mask = mask_of(checks, options);
  if (options.invariant) largest_.mode = SplitMode::kInvariant;
  // Forced splits depend on nothing but the request, so they are invariant too.
  if (!options.splits.empty()) {
    largest_.mode = SplitMode::kForced;
    largest_.splits = std::ranges::max(options.splits);
  }
  if (options.splits.size() > 1) request_splits_ = options.splits;
  max_pages_ = columns_of(batch);
  max_query_len_ = std::min(options.max_query_len.value_or(planned_.tokens), planned_.tokens);
  step_ = step_of(checks, batch);
  std::optional<Selection> selection = selection_of(checks, operands, planned_, largest_.mask);

  const Target target(checks, stream);
  Problem inner = inner_problem(planned_, planned_cache_, {});
  backend_ = target.resolve(options.backend, inner);
  // In invariant mode neither the batch nor a capacity may sway the choice of kernel.
  const int expected_tokens = options.max_query_len ? max_query_len_ : largest_.tokens_per_request;
  const int rows = planned_.group * (options.invariant ? 1 : std::max(expected_tokens, 1));
  if (planned_cache_.transform) {
    const AttentionKernel& kernel = target.choose(backend_, inner, rows);
    // A prompt's selected blocks may go KV-major, in a kernel that does not transform.
    const bool selects_for_prompt = selection && !inner.cache.is_latent() && rows > kernel.tile_rows;
    wraps_ = !kernel.transforms || selects_for_prompt;
    inner = posed(planned_, planned_cache_);
  }
  is_mixed_ = batch.query_starts && requests > 1;
  if (use == Use::kPlan || !selection) prepare_dense(checks, target, inner, rows, options.share_prefixes);
  if (use == Use::kPlan || selection) {
    const Sparse& sparse = sparse_.emplace(target, backend_, inner, largest_);
    std::size_t& bytes = call_scratch_.bytes;
    // A plan's calls may bring any selection. This much more spares a decode step's the slicing.
    constexpr std::size_t kSelectionBytes = 8 << 20;
    if (use == Use::kPlan) bytes = std::max(bytes, sparse.bytes_for_any(inner, bytes + kSelectionBytes));
    if (selection) {
      selection->step = step_;
      bytes = std::max(bytes, sparse.bytes_for(inner, *selection));
      occupancy_ = sparse.occupancy();
      if (use == Use::kPlan) sparse_kernels_ = sparse.kernels(inner, *selection);
    }
  }
  workspace_size_ = lay_out(nullptr);
}

void Schedule::prepare_dense(const Checks& checks, const Target& target, const Problem& problem, int rows,
                             bool share_prefixes) {
  kernel_ = &target.choose(backend_, problem, rows);
  const Configuration configuration = kernel_->configure(problem, rows);
  occupancy_ = configuration.occupancy;
  work_.tiling = configuration.tiling;
  capacity_ = capacity_for(largest_, work_.tiling);
  if (const AttentionKernel& shortest = target.choose(backend_, problem, planned_.group);
      sets_prompts_apart(problem, shortest)) {
    prompt_kernel_ = std::exchange(kernel_, &shortest);
    prompt_work_.tiling = std::exchange(work_.tiling, shortest.configure(problem, planned_.group).tiling);
    decode_tokens_ = work_.tiling.unit_rows() / planned_.group;
    Step decodes = largest_;
    decodes.tokens =
        static_cast<int>(std::min<int64_t>(decodes.tokens, (decodes.requests + int64_t{1}) * decode_tokens_));
    prompt_capacity_ = std::exchange(capacity_, capacity_for(decodes, work_.tiling));
  }
  if (share_prefixes) prepare_sharing(target, problem);
  capacity_.slices += group_capacity_.slices;
  capacity_.partial_rows += group_capacity_.partial_rows;
  capacity_.partial_rows = std::max(capacity_.partial_rows, prompt_capacity_.partial_rows);
  const int64_t max_rows = limits::kCount / planned_.cache.heads;
  checks.require(capacity_.partial_rows <= max_rows && capacity_.items < std::numeric_limits<int>::max(),
                 "splits must leave at most ", max_rows, " rows of partial results, got ",
                 capacity_.partial_rows);
  call_scratch_.bytes = lay_out_dense_call(nullptr);
}

// The prefill kernel has too few warps to dequantize at the memory's rate. So on a quantized cache, a mixed
// batch's decodes are worth a list and a kernel of their own.
bool Schedule::sets_prompts_apart(const Problem& problem, const AttentionKernel& for_decodes) const {
  constexpr int64_t kLeastStepBytes = 16 << 20;
  const CacheView& cache = problem.cache;
  if (use_ != Use::kPlan || !is_mixed_ || largest_.mode != SplitMode::kBalanced || largest_.mask.has_window())
    return false;
  return work_.tiling.queued && &for_decodes != kernel_ && traits_of(cache.format()).has_global_scale &&
         for_decodes.takes_fp8_queries == kernel_->takes_fp8_queries &&
         int64_t{largest_.requests} * largest_.max_keys >= kLeastStepBytes / key_bytes(cache);
}

std::size_t Schedule::lay_out_dense_call(void* base) {
  Arena arena(base);
  lay_out_partials(arena, planned_.cache, capacity_, work_);
  prompt_work_.partial_out = work_.partial_out;
  prompt_work_.partial_lse = work_.partial_lse;
  // Each kernel has ended before the next begins.
  const int64_t floats = std::max(
      {work_.tiling.flush_floats, sharing_.work.tiling.flush_floats, prompt_work_.tiling.flush_floats});
  work_.flushed = sharing_.work.flushed = prompt_work_.flushed = lay_out_flushed(arena, largest_, floats);
  return arena.used();
}

void Schedule::prepare_sharing(const Target& target, const Problem& problem) {
  // On a GPU the groups' kernel takes about 10 microseconds to start and end, and 2 to 5 with no groups.
  constexpr int64_t kLeastSavedBytes = 32 << 20;
  constexpr int64_t kLeastStepBytes = 256 << 20;
  constexpr int kMostTokens = 8;  // a request with more is not waiting on memory
  const CacheView& cache = planned_.cache;
  if (largest_.mode != SplitMode::kBalanced || largest_.mask.has_window() || cache.unpaged) return;
  if (largest_.requests < 2 || largest_.requests > kMaxSharingRequests || largest_.max_keys < kLeastPrefix)
    return;
  if (!target.on_cpu()) {
    if (int64_t{largest_.requests} * largest_.max_keys < kLeastStepBytes / key_bytes(cache)) return;
    sharing_.least_saving = kLeastSavedBytes / key_bytes(cache);
  }
  const AttentionKernel& tallest = target.choose(backend_, problem, kAnyRows);
  const int most_rows = static_cast<int>(std::min<int64_t>(
      {tallest.tile_rows / 2, work_.tiling.unit_rows(), int64_t{kMostTokens} * planned_.group}));
  if (most_rows < planned_.group) return;
  group_kernel_ = &tallest;
  sharing_.most_rows = most_rows;
  sharing_.page_size = cache.page_size;
  sharing_.work.tiling = tallest.configure(problem, tallest.tile_rows).tiling;
  group_capacity_ = capacity_for(largest_, work_.tiling, sharing_);
}

bool Schedule::widens() const {
  const bool taken =
      kernel_->takes_fp8_queries && (group_kernel_ == nullptr || group_kernel_->takes_fp8_queries);
  return planned_.q.dtype == DType::kE4M3 && !taken && !wraps_;
}

std::vector<std::string> Schedule::kernels() const {
  std::vector<std::string> names = sparse_kernels_;
  if (names.empty()) {
    if (widens()) names.emplace_back("widen_queries");
    if (prompt_kernel_ != nullptr) names.emplace_back(prompt_kernel_->name);
    names.emplace_back(kernel_->name);
    if (group_kernel_ != nullptr) names.push_back(std::string(group_kernel_->name) + "_on_shared_prefixes");
    if (backend_ != Backend::kCpu && work_.max_slices > 0) names.emplace_back("merge_splits");
  }
  if (wraps_) {
    names.insert(names.begin(), "prepare_queries");
    names.emplace_back("finish_rows");
  }
  return names;
}

std::optional<Schedule::Signature> Schedule::signature(Stream stream) const {
  const CacheView& cache = planned_.cache;
  const Mask& mask = largest_.mask;
  const bool has_shards = mask.period.value != mask.interleave.value;
  if (kernel_ == nullptr || cache.unpaged || has_shards || largest_.mode == SplitMode::kForced)
    return std::nullopt;
  const Checks checks = checks_of("attention");
  const Target target(checks, stream);
  uint64_t capture = 0;
  if constexpr (kHasCuda) {
    if (!target.on_cpu()) capture = cuda::capture_id(stream);
  }
  const auto address = [](const void* pointer) { return reinterpret_cast<intptr_t>(pointer); };
  return Signature{device_.index,
                   address(stream),
                   static_cast<int64_t>(capture),
                   address(kernel_),
                   address(group_kernel_),
                   work_.tiling.teams,
                   work_.tiling.unit_rows(),
                   work_.tiling.tile_keys,
                   static_cast<int64_t>(workspace_size_),
                   static_cast<int64_t>(call_scratch_.bytes),
                   largest_.requests,
                   largest_.tokens,
                   largest_.max_keys,
                   largest_.group,
                   static_cast<int64_t>(largest_.mode),
                   mask.causal ? mask.window : 0,
                   cache.heads,
                   cache.value_dim()};
}

std::size_t Schedule::lay_out(void* base) {
  Arena arena(base);
  call_scratch_.data = arena.take<std::byte>(static_cast<int64_t>(call_scratch_.bytes));
  if (!request_splits_.empty()) splits_ = arena.take<int>(std::ssize(request_splits_));
  if (wraps_) transformed_ = lay_out_transformed(arena, planned_);
  if (kernel_ == nullptr) return arena.used();
  lay_out_dense_call(call_scratch_.data);
  lay_out_list(arena, capacity_, work_);
  const Capacity either{std::max(capacity_.units, prompt_capacity_.units),
                        std::max({capacity_.items, group_capacity_.items, prompt_capacity_.items}), 0, 0};
  scratch_ = lay_out_planner(arena, largest_.requests, either);
  // Wrong query starts must not overfill a list. There are no more units of groups than of their requests.
  scratch_.max_units = static_cast<int>(capacity_.units);
  if (prompt_kernel_ != nullptr) lay_out_list(arena, prompt_capacity_, prompt_work_);
  if (group_kernel_ != nullptr) {
    lay_out_list(arena, {0, group_capacity_.items, 0, 0}, sharing_.work);
    sharing_.work.partial_out = work_.partial_out;
    sharing_.work.partial_lse = work_.partial_lse;
    sharing_.sharers = arena.take<Sharer>(largest_.requests);
    sharing_.gathered = arena.take<Gathered>(largest_.tokens);
    for (int** array : {&sharing_.marks, &sharing_.starts, &sharing_.lengths, &sharing_.splits})
      *array = arena.take<int>(largest_.requests + 1);
  }
  if (widens()) widened_ = lay_out_widened(arena, planned_, largest_.tokens);
  if (use_ == Use::kPlan) table_ = arena.take<int>(int64_t{largest_.requests} * max_pages_);
  for (int** array : {&kv_lens_, &query_starts_}) *array = arena.take<int>(largest_.requests + 1);
  if (largest_.mask.has_window()) depths_ = arena.take<uint8_t>(largest_.tokens);
  return arena.used();
}

// `batch` has passed check_shapes.
Step Schedule::step_of(const Checks& checks, const Batch& batch) const {
  Step step = largest_;
  if (batch.kv_starts) {
    step.kv_starts = static_cast<const int*>(batch.kv_starts.data);
  } else {
    const auto& shape = batch.page_table.shape;
    checks.require(shape[0] <= largest_.requests && shape[1] <= max_pages_,
                   "page_table must fit the plan's [", largest_.requests, ", ", max_pages_, "], got [",
                   shape[0], ", ", shape[1], "]");
    step.requests = static_cast<int>(shape[0]);
    step.kv_lens = static_cast<const int*>(batch.kv_lens.data);
  }
  step.max_keys = max_keys_of(batch, planned_.cache);
  if (batch.query_starts) {
    step.query_starts = static_cast<const int*>(batch.query_starts.data);
    step.tokens_per_request = 0;
    return step;
  }
  checks.require(largest_.tokens_per_request * largest_.requests == largest_.tokens,
                 "without query_starts, q must have a multiple of the ", largest_.requests,
                 " requests as its tokens, got ", largest_.tokens);
  checks.require(step.tokens_per_request <= max_query_len_,
                 "max_query_len must be at least T / B = ", step.tokens_per_request, ", got ",
                 max_query_len_);
  return step;
}

void Schedule::plan(const Checks& checks, const Target& target, const Batch& batch,
                    const Workspace* workspace, portable::Reuse reuse) {
  Step step = step_of(checks, batch);
  if (workspace != nullptr) check_workspace(checks, *workspace, workspace_size_);
  extent_ = target.checks_indices()
                ? check_indices(checks, target, batch, step, planned_.cache, max_query_len_)
                : Extent{.longest = step.requests > 0 ? step.tokens_per_request : 0};
  if (workspace != nullptr) {
    lay_out(workspace->data);
    if (splits_ != nullptr) target.upload(request_splits_, splits_);
    initialized_ = true;
  }
  step.request_splits = splits_;
  sharing_.pages = table_of(batch);
  if (step.tokens > 0 && kernel_ != nullptr) {
    Step own = step;
    if (prompt_kernel_ != nullptr) {
      Step prompts = step;
      own.most_tokens = decode_tokens_;
      prompts.least_tokens = decode_tokens_ + 1;
      PlannerScratch for_prompts = scratch_;
      for_prompts.max_units = static_cast<int>(prompt_capacity_.units);
      target.plan(prompts, for_prompts, prompt_work_, {}, {});
    }
    target.plan(own, scratch_, work_, sharing_,
                {table_of(batch), columns_of(batch), table_, max_pages_, largest_.requests, kv_lens_,
                 query_starts_, reuse});
  }
  step_ = step;
  if (use_ == Use::kOnce) return;
  // A captured call must suit every later step.
  step_.requests = largest_.requests;
  step_.max_keys = largest_.max_keys;
  step_.kv_lens = kv_lens_;
  step_.query_starts = query_starts_;
}

void Schedule::initialize(Workspace workspace, const Batch& batch, Stream stream) {
  const Checks checks = checks_of("plan");
  require_pages(checks, batch);
  check_shapes(checks, batch);
  plan(checks, Target(checks, stream), batch, &workspace);
}

void Schedule::update(const Batch& batch, Stream stream) {
  const Checks checks = checks_of("plan.update");
  checks.require(initialized_, "the plan must have a workspace, but initialize has not been called");
  require_pages(checks, batch);
  check_shapes(checks, batch);
  plan(checks, Target(checks, stream), batch, nullptr);
}

void Schedule::require_same_kind(const Checks& checks, const Problem& problem,
                                 const TransformedCache& transformed) const {
  const auto same = [&](const char* what, const auto& planned, const auto& given) {
    checks.require(given == planned, what, " must be ", planned, ", as in the plan, got ", given);
  };
  const auto kind = [](const CacheView& cache) {
    if (cache.values == ValueChannels::kWholeKey) return std::string_view("EntryCache");
    return std::string_view(cache.is_latent() ? "MLACache" : "KVCache");
  };
  const CacheView& planned = planned_.cache;
  const CacheView& cache = problem.cache;
  same("the cache's device", device_, checks.device());
  same("the cache's class", kind(planned), kind(cache));
  same("the cache's format", planned.format(), cache.format());
  same("the cache's page_size", planned.page_size, cache.page_size);
  same("the cache's kv_heads", planned.heads, cache.heads);
  same("the cache's key dimension", planned.key_dim(), cache.key_dim());
  same("the cache's value dimension", planned.value_dim(), cache.value_dim());
  const auto presence = [](const Transform& transform) {
    return std::string_view(transform ? "given" : "none");
  };
  same("the cache's transform", presence(planned_cache_.transform), presence(transformed.transform));
  same("the number of q's heads", planned_.group * planned.heads, problem.group * cache.heads);
  if (problem.q.dtype != planned_.q.dtype) {
    checks.fail(Error::Kind::kType, "q must be ", planned_.q.dtype, ", as in the plan, got ",
                problem.q.dtype);
  }
}

void Schedule::attend(const Checks& checks, const Target& target, const Operands& operands, Problem problem,
                      TransformedCache cache, PageTable pages, const Dialect& dialect) const {
  checks.require(!problem.has_tree() || problem.tree.width >= extent_.longest,
                 "tree_mask must have a column for each of a request's ", extent_.longest,
                 " new tokens, got ", problem.tree.width);
  target.check_scales(problem.cache);
  target.check_transform(cache.transform, problem.cache.heads);
  target.check_scale("q_scale", problem.q_scale, problem.cache.heads);
  problem.pages = pages;
  problem.empty_lse = dialect.empty_lse;
  problem.mask = largest_.mask;
  problem.tree.depths = depths_;
  if (problem.mask.offset > 0) problem.sinks = nullptr;
  std::optional<Selection> selection = selection_of(checks, operands, problem, problem.mask);
  if (selection) {
    selection->step = step_;
    if (target.checks_indices()) check_entries(checks, target, operands, *selection, dialect.skips_unheld);
    problem.max_logits = max_logits_of(checks, dialect, problem);
    cache.residuals = {};  // the first key may lie anywhere in a selection, or nowhere
  } else if (problem.has_tree() && problem.mask.has_window()) {
    target.measure_depths(problem, work_, scratch_.requests);
  }
  const transform::Attending attending{problem, cache, transformed_};
  if (wraps_) target.run(transform::PrepareQueries{attending, step_});
  const Problem inner = posed(problem, cache);
  // NOLINTNEXTLINE(bugprone-unchecked-optional-access): every plan has it, and so has a call that selects.
  selection ? sparse_->run(target, inner, *selection, call_scratch_) : attend_densely(target, inner);
  if (wraps_) target.run(transform::Finish{attending});
}

Problem Schedule::posed(Problem problem, const TransformedCache& cache) const {
  problem.fp8_products = planned_.fp8_products;
  if (wraps_) return inner_problem(problem, cache, transformed_);
  problem.transform = cache.transform;
  problem.residuals = cache.residuals;
  return problem;
}

void Schedule::attend_densely(const Target& target, const Problem& problem) const {
  const Problem wide = widens() ? widen(target, problem, widened_) : problem;
  const Pass requests{*kernel_, kernel_->takes_fp8_queries ? problem : wide, work_};
  if (prompt_kernel_ != nullptr) target.attend({*prompt_kernel_, requests.problem, prompt_work_}, nullptr);
  if (group_kernel_ == nullptr) return target.attend(requests, nullptr);
  Problem shared = group_kernel_->takes_fp8_queries ? problem : wide;
  shared.gathered = sharing_.gathered;
  shared.mask = kUnmasked;
  shared.tree = {};
  shared.sinks = nullptr;
  const Pass groups{*group_kernel_, shared, sharing_.work};
  target.attend(requests, &groups);
}

void Schedule::run(const Operands& operands, Stream stream) const {
  const Checks checks = checks_for("plan", operands.cache);
  checks.require(initialized_, "the plan must have a workspace, but initialize has not been called");
  const Problem problem = problem_of(checks, operands);
  require_runnable(checks, operands);
  const TransformedCache cache = transformed_view_of(checks, operands.cache, problem.cache);
  require_same_kind(checks, problem, cache);
  checks.range("the number of q's tokens", problem.tokens, extent_.tokens, planned_.tokens);
  checks.require(problem.cache.num_pages >= extent_.pages, "cache must have the ", extent_.pages,
                 " pages that page_table reaches, got ", problem.cache.num_pages);
  const Target target(checks, stream);
  if (problem.tokens == 0) return;
  target.require_support(backend_, kernel_, posed(problem, cache));
  attend(checks, target, operands, problem, cache, {table_, max_pages_}, {});
}

void Schedule::run_once(const Operands& operands, const Batch& batch, Workspace workspace, Stream stream,
                        const Dialect& dialect) {
  const Checks checks = checks_once(operands, batch);
  require_runnable(checks, operands);
  const Target target(checks, stream);
  if (dialect.checks_only) {
    if (target.checks_indices()) check_indices(checks, target, batch, step_, planned_.cache, max_query_len_);
    return;
  }
  plan(checks, target, batch, &workspace, dialect.reuse);
  if (planned_.tokens > 0)
    attend(checks, target, operands, planned_, planned_cache_, table_of(batch), dialect);
}

}  // namespace latens
