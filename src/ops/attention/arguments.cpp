#include "ops/attention/arguments.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "ops/cache/cache.h"
#include "ops/limits.h"

namespace latens {
namespace {

void check_queries(const Checks& checks, const Operands& operands, const CacheView& cache) {
  DTypes dtypes = query_types(checks, cache.format());
  constexpr std::array kOnFp8{DType::kE4M3, DType::kBFloat16, DType::kFloat16, DType::kFloat32};
  if (traits_of(cache.format()).has_global_scale) dtypes = DTypes(kOnFp8).first(dtypes.size() + 1);
  const Tensor& q = operands.q;
  checks.require(cache.values == ValueChannels::kLatent || !operands.q_rope, "q_rope needs an MLACache, got ",
                 cache.is_latent() ? "an EntryCache" : "a KVCache");
  checks.input("q", q, dtypes, {"T", "H", operands.q_rope ? cache.a.dim : cache.key_dim()});
  const int64_t heads = q.shape[1];
  if (operands.q_rope)
    checks.input("q_rope", operands.q_rope, std::array{q.dtype}, {q.shape[0], heads, cache.b.dim});
  checks.require(heads > 0 && heads % cache.heads == 0, "q must have a positive multiple of the cache's ",
                 cache.heads, " kv_heads as its heads, got ", heads);
  checks.require(std::max<int64_t>(q.shape[0], 1) <= limits::kCount / heads, "q must have at most ",
                 limits::kCount, " rows (T * H), got ", q.shape[0], " * ", heads);
}

void add_score_options(const Checks& checks, const Operands& operands, Problem& problem) {
  if (operands.q_scale) {
    checks.require(problem.q.dtype == DType::kE4M3, "q_scale needs q to be ", DType::kE4M3, ", got ",
                   problem.q.dtype);
    problem.q_scale = global_scale(checks, "q_scale", *operands.q_scale, Format::kFP8, problem.cache.heads);
  }
  if (operands.softcap) {
    problem.softcap = *operands.softcap;
    checks.require(problem.softcap >= 1e-30F && problem.softcap <= 1e30F,
                   "softcap must be positive, from 1e-30 to 1e30, got ", problem.softcap);
    problem.inverse_softcap = 1 / problem.softcap;
  }
  if (operands.sinks) {
    checks.input("sinks", operands.sinks, kFloat32Only, {operands.q.shape[1]});
    problem.sinks = static_cast<const float*>(operands.sinks.data);
  }
  if (const Tensor& tree = operands.tree_mask) {
    checks.input("tree_mask", tree, std::array{DType::kBool}, {problem.tokens, "n"});
    checks.range("n of tree_mask", tree.shape[1], std::min(problem.tokens, 1), kMaxTreeTokens);
    problem.tree = {static_cast<const uint8_t*>(tree.data), byte_stride(tree, 0),
                    static_cast<int>(tree.shape[1])};
  }
}

// Returns each request's count.
std::vector<int> check_starts(const Checks& checks, const char* name, const HostIndices& starts, int requests,
                              int total) {
  checks.require(starts.at(0) == 0, name, "[0] must be 0, got ", starts.at(0));
  std::vector<int> counts(requests);
  for (int request = 0; request < requests; ++request) {
    checks.range({name, request + 1}, starts.at(request + 1), starts.at(request), total);
    counts[request] = static_cast<int>(starts.at(request + 1) - starts.at(request));
  }
  return counts;
}

// Returns how many of the cache's pages the entries in use reach.
int check_pages(const Checks& checks, const Target& target, const Batch& batch, const Step& step,
                const CacheView& cache, std::span<const int> query_lens) {
  const HostIndices lengths = target.on_host(batch.kv_lens);
  const HostIndices table = target.on_host(batch.page_table);
  const Mask& mask = step.mask;
  const bool holds_any_length = mask.keys_before(kMaxPositions) <= step.max_keys;
  const int longest = holds_any_length ? kMaxPositions : mask.position_of(step.max_keys);
  int pages = 0;
  for (int request = 0; request < step.requests; ++request) {
    const auto length = static_cast<int>(lengths.at(request));
    checks.require(length >= 0 && length <= longest, "kv_lens[", request, "] must be from 0 to ", longest,
                   ", the keys that page_table can hold, got ", length);
    const KeyRange used{mask.begin(length - query_lens[request]), mask.keys_before(length)};
    if (used.begin >= used.end) continue;
    for (int index = used.begin / cache.page_size; index <= (used.end - 1) / cache.page_size; ++index) {
      const int64_t page = table.at(index, request);
      checks.require(page >= 0 && page < cache.num_pages, "page_table[", request, ", ", index,
                     "] must be from 0 to ", cache.num_pages - 1, ", got ", page);
      pages = std::max(pages, static_cast<int>(page) + 1);
    }
  }
  return pages;
}

}  // namespace

DTypes query_types(const Checks& checks, Format format) {
  static constexpr std::array kForBF16{DType::kBFloat16, DType::kFloat32};
  const bool needs_range = format == Format::kBF16 || format == Format::kMXFP4 || format == Format::kMXFP8;
  DTypes dtypes = needs_range ? DTypes(kForBF16) : DTypes(kFloatTypes);
  if (format == Format::kFP16) dtypes = dtypes.subspan(1);
  return checks.device().type == Device::Type::kCpu ? dtypes : dtypes.first(dtypes.size() - 1);
}

void check_workspace(const Checks& checks, Workspace workspace, std::size_t bytes) {
  constexpr std::size_t kAlignment = 16;
  checks.require(workspace.bytes >= bytes, "workspace must have at least ", bytes, " bytes, got ",
                 workspace.bytes);
  checks.require(
      workspace.data != nullptr && reinterpret_cast<std::uintptr_t>(workspace.data) % kAlignment == 0,
      "workspace must point to memory aligned to ", kAlignment, " bytes, got address ", workspace.data);
}

Problem problem_of(const Checks& checks, const Operands& operands, bool unpaged) {
  Problem problem;
  const CacheView& cache = problem.cache =
      unpaged ? unpaged_view_of(checks, operands.cache) : view_of(checks, operands.cache);
  checks.require(cache.value_dim() > 0, "cache must hold values, got one of keys alone");
  check_queries(checks, operands, cache);
  problem.runs = Runs(cache, cache.page_size);
  const Tensor& q = operands.q;
  problem.tokens = static_cast<int>(q.shape[0]);
  problem.group = static_cast<int>(q.shape[1]) / cache.heads;
  problem.by_group = Divisor(problem.group);
  problem.q = rows_of(q);
  problem.fp8_products = q.dtype == DType::kE4M3;
  problem.q_rope = rows_of(operands.q_rope);
  if (cache.is_latent() && !operands.q_rope) {
    problem.q_rope = problem.q;
    if (problem.tokens > 0) problem.q_rope.data += int64_t{cache.a.dim} * size_of(q.dtype);
  }

  problem.scale = operands.scale.value_or(1.0F);
  checks.require(std::isfinite(problem.scale), "scale must be finite, got ", problem.scale);
  add_score_options(checks, operands, problem);

  problem.out.dtype = q.dtype == DType::kE4M3 ? DType::kBFloat16 : q.dtype;
  if (operands.out) {
    const std::array dtypes{problem.out.dtype, DType::kFloat32};
    checks.output("out", operands.out, DTypes(dtypes).first(q.dtype == DType::kFloat32 ? 1 : 2),
                  {q.shape[0], q.shape[1], cache.value_dim()});
    problem.out = rows_of(operands.out);
  }
  if (operands.lse) checks.output("lse", operands.lse, kFloat32Only, {q.shape[0], q.shape[1]});
  problem.lse = rows_of(operands.lse);
  return problem;
}

std::optional<Selection> selection_of(const Checks& checks, const Operands& operands, const Problem& problem,
                                      const Mask& mask) {
  checks.range("block_size", operands.block_size, 1, kMaxSelectedKeys);
  if (!operands.blocks && !operands.tokens) return std::nullopt;
  checks.require(!operands.blocks || !operands.tokens, "blocks or tokens must be left out, got both");
  const CacheView& cache = problem.cache;
  const char* name = operands.blocks ? "blocks" : "tokens";
  const Tensor& entries = operands.blocks ? operands.blocks : operands.tokens;
  if (operands.blocks) {
    checks.input(name, entries, kInt32Only, {problem.tokens, cache.heads, "k"});
  } else {
    checks.input(name, entries, kInt32Only, {problem.tokens, "k"});
  }
  const int block = operands.blocks ? operands.block_size : 1;
  const int64_t k = entries.shape[entries.rank - 1];
  const int most = kMaxSelectedKeys / block;
  checks.require(k <= most, "k of ", name, " must be at most ", most, ", got ", k);
  checks.require(!cache.unpaged, name, " needs a page table, got kv_starts");
  checks.require(!problem.has_tree() || !mask.has_window(), name, " goes with tree_mask or window, got both");
  const int64_t slots = int64_t{cache.num_pages} * cache.page_size;
  checks.range("the number of the cache's slots", slots, 0, std::numeric_limits<int>::max());
  return Selection{rows_of(entries), operands.blocks ? cache.heads : 1, static_cast<int>(k), block};
}

int check_shapes(const Checks& checks, const Batch& batch) {
  if (batch.kv_starts) {
    checks.require(!batch.page_table && !batch.kv_lens,
                   "page_table and kv_lens must be left out with kv_starts, got a tensor");
    checks.input("query_starts", batch.query_starts, kInt32Only, {"B + 1"});
    const int64_t entries = batch.query_starts.shape[0];
    checks.range("B + 1 of query_starts", entries, 1, limits::kCount);
    checks.input("kv_starts", batch.kv_starts, kInt32Only, {entries});
    return static_cast<int>(entries - 1);
  }
  checks.input("page_table", batch.page_table, kInt32Only, {"B", "max_pages"});
  const int64_t requests = batch.page_table.shape[0];
  checks.range("B of page_table", requests, 0, limits::kCount);
  checks.range("max_pages of page_table", batch.page_table.shape[1], 0, limits::kCount);
  checks.input("kv_lens", batch.kv_lens, kInt32Only, {requests});
  if (batch.query_starts) checks.input("query_starts", batch.query_starts, kInt32Only, {requests + 1});
  return static_cast<int>(requests);
}

Mask mask_of(const Checks& checks, const PlanOptions& options) {
  const int window = options.window.value_or(kMaxPositions);
  checks.require(window >= 1, "window must be at least 1, got ", window);
  checks.require(options.causal || !options.window, "window needs causal to be true, got false");
  const auto [rank, world, interleave] = options.shard;
  checks.range("shard's world", world, 1, limits::kCount);
  checks.range("shard's rank", rank, 0, world - 1);
  checks.range("shard's interleave", interleave, 1, limits::kCount / world);
  return {options.causal, std::min(window, kMaxPositions), Divisor(world * interleave), Divisor(interleave),
          rank * interleave};
}

void check_options(const Checks& checks, const PlanOptions& options, int requests) {
  if (options.max_query_len) checks.range("max_query_len", *options.max_query_len, 1, limits::kCount);
  const int64_t count = std::ssize(options.splits);
  checks.require(count <= 1 || count == requests, "splits must have one entry, or one for each of the ",
                 requests, " requests, got ", count);
  for (int64_t index = 0; index < count; ++index) {
    checks.range({"splits", count > 1 ? index : -1}, options.splits[index], 1, limits::kSplits);
  }
}

Extent check_indices(const Checks& checks, const Target& target, const Batch& batch, const Step& step,
                     const CacheView& cache, int max_query_len) {
  const std::vector<int> query_lens =
      batch.query_starts ? check_starts(checks, "query_starts", target.on_host(batch.query_starts),
                                        step.requests, step.tokens)
                         : std::vector(step.requests, step.tokens_per_request);
  Extent extent;
  for (int request = 0; request < step.requests; ++request) {
    const int tokens = query_lens[request];
    checks.require(tokens <= max_query_len,
                   "query_starts must give a request at most max_query_len = ", max_query_len,
                   " tokens, got ", tokens, " for request ", request);
    extent.tokens += tokens;
    extent.longest = std::max(extent.longest, tokens);
  }
  if (batch.kv_starts) {
    check_starts(checks, "kv_starts", target.on_host(batch.kv_starts), step.requests, step.max_keys);
  } else {
    extent.pages = check_pages(checks, target, batch, step, cache, query_lens);
  }
  return extent;
}

void check_entries(const Checks& checks, const Target& target, const Operands& operands,
                   const Selection& selection, bool skips_unheld) {
  const auto on_host = [&](const void* data, int rows, int columns, int64_t row_bytes = 0) {
    return target.on_host(Tensor(const_cast<void*>(data), DType::kInt32, checks.device(), {rows, columns},
                                 {std::max<int64_t>(row_bytes / size_of(DType::kInt32), columns), 1}));
  };
  const Step& step = selection.step;
  const char* name = operands.blocks ? "blocks" : "tokens";
  const HostIndices lengths = on_host(step.kv_lens, 1, step.requests);
  const HostIndices starts =
      on_host(step.query_starts, 1, step.query_starts != nullptr ? step.requests + 1 : 0);
  const auto start = [&](int request) {
    return step.query_starts != nullptr ? static_cast<int>(starts.at(request))
                                        : request * step.tokens_per_request;
  };
  const int64_t stride = selection.entries.token_stride;
  std::vector<int64_t> sorted(selection.k);
  for (int list = 0; list < selection.lists; ++list) {
    const HostIndices entries =
        on_host(selection.list_of(0, list), stride > 0 ? start(step.requests) : 1, selection.k, stride);
    for (int request = 0; request < step.requests; ++request) {
      const int64_t count = ceil_div<int64_t>(lengths.at(request), selection.block);
      for (int token = start(request); token < start(request + 1); ++token) {
        for (int i = 0; i < selection.k; ++i) sorted[i] = entries.at(i, stride > 0 ? token : 0);
        std::ranges::sort(sorted);
        for (int i = 0; i < selection.k; ++i) {
          if (skips_unheld && (sorted[i] < 0 || sorted[i] >= count)) continue;
          checks.require(-1 <= sorted[i] && sorted[i] < count, Name(name, token),
                         " must hold entries from -1 to ", count - 1, ", as request ", request, " has ",
                         lengths.at(request), " keys, got ", sorted[i]);
          checks.require(i == 0 || sorted[i] < 0 || sorted[i] != sorted[i - 1], Name(name, token),
                         " must hold distinct entries, got ", sorted[i], " twice");
        }
      }
    }
  }
}

}  // namespace latens
