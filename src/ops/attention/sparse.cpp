#include "ops/attention/sparse.h"

#include <algorithm>
#include <numeric>

#include "cpu/selection.h"
#include "cuda/sm90/attention/attention.h"
#include "ops/attention/scratch.h"
#include "ops/dispatch/kernel_log.h"

namespace latens {
namespace {

// Partial results are most of KV-major attention's scratch, and more of them means fewer reads of each block.
constexpr std::size_t kKvMajorBytes = std::size_t{5} << 28;
constexpr std::size_t kByTokenBytes = std::size_t{1} << 28;
// With more choices, a slice's partial results would hold too few tokens for any block to be shared.
constexpr int kMaxKvMajorK = 2048;
// One block plans a slice.
constexpr int kMaxSliceTokens = 1 << 16;

// As the KV-major kernel gets it.
Problem with_wide_queries(Problem problem) {
  if (problem.q.dtype == DType::kE4M3) problem.q = {.dtype = DType::kFloat16};
  return problem;
}

Problem slice_of(Problem problem, const Selection& selection) {
  for (Rows* rows : {&problem.q, &problem.q_rope, &problem.out, &problem.lse, &problem.offsets}) {
    if (rows->data != nullptr) rows->data = rows->at(selection.first_token, 0);
  }
  if (problem.max_logits != nullptr)
    problem.max_logits += int64_t{selection.first_token} * problem.group * problem.cache.heads;
  problem.tokens = selection.tokens;
  return problem;
}

}  // namespace

Sparse::Sparse(const Target& target, Backend backend, const Problem& problem, const Step& largest)
    : largest_(largest),
      on_cpu_(target.on_cpu()),
      kernel_(&target.choose(backend, problem, problem.group)),
      configuration_(kernel_->configure(problem, problem.group)) {
  if constexpr (kHasSm90) {
    if (backend == Backend::kSm90) kv_major_kernel_ = &sm90::sparse_prefill_kernel();
  }
}

bool Sparse::widens(const Problem& problem, bool is_kv_major) const {
  return problem.q.dtype == DType::kE4M3 && (is_kv_major || !kernel_->takes_fp8_queries);
}

void Sparse::lay_out_batch(Arena& arena, const Problem& problem, const Selection& selection,
                           Layout& layout) const {
  const CacheView& cache = problem.cache;
  const int run = is_plain(problem, largest_.mask) ? std::gcd(selection.block, cache.page_size) : 1;
  const int64_t lists = int64_t{layout.tokens} * selection.lists;
  TokenBatch& batch = layout.batch;
  batch.runs = Runs(cache, run);
  batch.block_runs = Divisor(selection.block / run);
  batch.columns = std::min(selection.k * selection.block, largest_.max_keys) / run + 1;
  batch.table = arena.take<int>(lists * batch.columns);
  batch.lengths = arena.take<int>(lists);
  batch.starts = arena.take<int>(layout.tokens + 1);
  int* splits = arena.take<int>(layout.tokens);
  if (selection.step.request_splits != nullptr) batch.splits = splits;
  layout.step = {.kv_lens = batch.lengths,
                 .query_starts = batch.starts,
                 .requests = layout.tokens,
                 .tokens = layout.tokens,
                 .max_keys = std::min(selection.k * selection.block, largest_.max_keys),
                 .group = problem.group,
                 .mask = kUnmasked,
                 .mode = largest_.mode,
                 .splits = largest_.splits,
                 .request_splits = batch.splits,
                 .lens_per_request = selection.lists};
  layout.work.tiling = configuration_.tiling;
  StaticSchedule& static_schedule = batch.static_schedule = StaticSchedule(layout.step, layout.work.tiling);
  const Capacity capacity = static_schedule.splits > 0 ? static_schedule.capacity(layout.tokens)
                                                       : capacity_for(layout.step, layout.work.tiling);
  lay_out_partials(arena, cache, capacity, layout.work);
  layout.work.flushed = lay_out_flushed(arena, layout.step, layout.work.tiling.flush_floats);
  lay_out_list(arena, capacity, layout.work);
  static_schedule.work = layout.work;
  if (static_schedule.splits == 0) layout.scratch = lay_out_planner(arena, layout.tokens, capacity);
}

void Sparse::lay_out_kv_major(Arena& arena, const Problem& problem, const Selection& selection,
                              Layout& layout) const {
  const int64_t head_choices = int64_t{layout.tokens} * selection.k;
  const int64_t rows = head_choices * selection.lists * problem.group;
  KvMajor& kv_major = layout.kv_major;
  kv_major.blocks = ceil_div(largest_.max_keys, selection.block);
  const int64_t head_blocks = int64_t{largest_.requests} * kv_major.blocks;
  kv_major.task_queries = std::max(1, kv_major_kernel_->task_rows / problem.group);
  kv_major.max_tasks =
      static_cast<int>(head_choices / kv_major.task_queries + std::min(head_choices, head_blocks));
  kv_major.counts = arena.take<int>(1 + selection.lists * (1 + head_blocks));
  kv_major.ranks = arena.take<int>(head_choices * selection.lists);
  kv_major.block_queries = arena.take<BlockQuery>(head_choices * selection.lists);
  kv_major.tasks = arena.take<BlockTask>(int64_t{kv_major.max_tasks} * selection.lists);
  kv_major.partial_out = arena.take<std::byte>(rows * 2 * problem.cache.b.dim);
  kv_major.partial_lse = arena.take<float>(rows);
}

// The slice is halved until it fits, or is one token.
Sparse::Layout Sparse::fit(const Problem& problem, const Selection& selection, bool is_kv_major,
                           Workspace scratch) const {
  for (int tokens = std::clamp(problem.tokens, 1, kMaxSliceTokens);; tokens = ceil_div(tokens, 2)) {
    Layout layout{is_kv_major, tokens};
    Arena arena(scratch.data);
    if (widens(problem, is_kv_major)) layout.widened = lay_out_widened(arena, problem, tokens);
    is_kv_major ? lay_out_kv_major(arena, problem, selection, layout)
                : lay_out_batch(arena, problem, selection, layout);
    layout.bytes = arena.used();
    if (layout.bytes <= scratch.bytes || tokens == 1) return layout;
  }
}

// Costs are estimates, in keys that a token could read for itself.
bool Sparse::gains_by_kv_major(const Layout& layout, const Selection& selection) const {
  constexpr int kPerRow = 3;
  constexpr int kPerBlock = 2 * kMaxKvMajorBlock;
  constexpr int kPerSlice = 1 << 19;
  const int64_t rows = int64_t{layout.tokens} * selection.k * selection.lists * largest_.group;
  if (rows > kMaxKvMajorRows) return false;
  // A batch with query starts is taken for one prompt among decodes.
  const int each = selection.step.tokens_per_request;
  const int64_t prompts = each > 0 ? ceil_div(layout.tokens, each) : 1;
  const int64_t decodes = each > 0 ? 0 : largest_.requests - 1;
  const int64_t choices = int64_t{layout.tokens} * selection.k;
  const int64_t blocks = std::min(choices, prompts * layout.kv_major.blocks + decodes * selection.k);
  return rows * kPerRow + selection.lists * blocks * kPerBlock + kPerSlice <
         selection.lists * choices * selection.block;
}

Sparse::Layout Sparse::choose(const Problem& problem, const Selection& selection, Workspace scratch) const {
  const bool allows_kv_major = kv_major_kernel_ != nullptr && largest_.mode == SplitMode::kBalanced &&
                               is_plain(problem, largest_.mask) && selection.block <= kMaxKvMajorBlock &&
                               selection.k <= kMaxKvMajorK && selection.lists == problem.cache.heads &&
                               !problem.transform && kv_major_kernel_->supports(with_wide_queries(problem));
  if (allows_kv_major) {
    const Layout layout = fit(problem, selection, true, scratch);
    if (layout.bytes <= scratch.bytes && gains_by_kv_major(layout, selection)) return layout;
  }
  return fit(problem, selection, false, {scratch.data, std::min(scratch.bytes, kByTokenBytes)});
}

std::size_t Sparse::bytes_for(const Problem& problem, const Selection& selection) const {
  return choose(problem, selection, {nullptr, kKvMajorBytes}).bytes;
}

std::size_t Sparse::bytes_for_any(const Problem& problem, std::size_t budget) const {
  const Selection widest{.entries = {}, .lists = problem.cache.heads, .k = kMaxSelectedKeys};
  return fit(problem, widest, false, {nullptr, budget}).bytes;
}

std::vector<std::string> Sparse::kernels(const Problem& problem, const Selection& selection) const {
  const Layout layout = choose(problem, selection, {nullptr, kKvMajorBytes});
  std::vector<std::string> names;
  if (widens(problem, layout.is_kv_major)) names.emplace_back("widen_queries");
  if (layout.is_kv_major) {
    names.insert(names.end(), {"list_kv_major", kv_major_kernel_->name, "merge_blocks"});
    return names;
  }
  names.insert(names.end(), {"list_selected", kernel_->name});
  if (!on_cpu_ && layout.work.max_slices > 0) names.emplace_back("merge_splits");
  return names;
}

void Sparse::run_by_token(const Target& target, const Problem& whole, Problem slice,
                          const Selection& selection, const Layout& layout) const {
  const TokenBatch& batch = layout.batch;
  if (on_cpu_) {
    cpu::list_selected(whole, selection, batch);
  } else if constexpr (kHasCuda) {
    portable::list_selected(whole, selection, batch, target.stream());
  }
  Step step = layout.step;
  step.requests = step.tokens = selection.tokens;
  if (batch.static_schedule.splits == 0) target.plan(step, layout.scratch, layout.work, {}, {});
  slice.pages = {batch.table, batch.columns, nullptr, selection.lists > 1 ? batch.lengths : nullptr};
  slice.runs = batch.runs;
  slice.selected = true;
  slice.mask = kUnmasked;
  slice.tree = {};
  target.attend({*kernel_, slice, layout.work}, nullptr);
}

void Sparse::run(const Target& target, const Problem& problem, const Selection& selection,
                 Workspace scratch) const {
  Layout layout = choose(problem, selection, scratch);
  Selection& part = layout.kv_major.selection = selection;
  for (; part.first_token < problem.tokens; part.first_token += layout.tokens) {
    part.tokens = std::min(layout.tokens, problem.tokens - part.first_token);
    Problem slice = slice_of(problem, part);
    if (widens(slice, layout.is_kv_major)) slice = widen(target, slice, layout.widened);
    if (!layout.is_kv_major) {
      run_by_token(target, problem, slice, part, layout);
    } else if constexpr (kHasCuda) {
      log_kernel(kv_major_kernel_->name, "attention of ", part.tokens, " tokens to blocks of ",
                 selection.block);
      portable::list_kv_major(layout.kv_major, target.stream());
      kv_major_kernel_->run(slice, layout.kv_major, target.stream());
      portable::merge_blocks(slice, layout.kv_major, target.stream());
    }
  }
}

}  // namespace latens
