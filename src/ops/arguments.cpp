#include "ops/arguments.h"

#include <algorithm>
#include <cmath>

#include "ops/cache.h"
#include "ops/limits.h"

namespace latens {
namespace {

void check_queries(const Checks& checks, const Operands& operands, const CacheView& cache) {
  const Format format = cache.format();
  const bool sixteen_bits = format == Format::kBF16 || format == Format::kFP16;
  const std::array own_type{storage_types(format).front(), DType::kFloat32};
  DTypes dtypes = sixteen_bits ? DTypes(own_type) : DTypes(kFloatTypes);
  if (checks.device().type != Device::Type::kCpu) dtypes = dtypes.first(dtypes.size() - 1);

  const Tensor& q = operands.q;
  checks.require(cache.mla || !operands.q_rope, "q_rope needs an MLACache, got a KVCache");
  checks.input("q", q, dtypes, {"T", "H", operands.q_rope ? cache.a.dim : cache.key_dim()});
  const int64_t heads = q.shape[1];
  if (operands.q_rope)
    checks.input("q_rope", operands.q_rope, std::array{q.dtype}, {q.shape[0], heads, cache.b.dim});
  checks.require(heads > 0 && heads % cache.heads == 0, "q must have a positive multiple of the cache's ",
                 cache.heads, " kv_heads as its heads, got ", heads);
  checks.require(std::max<int64_t>(q.shape[0], 1) <= limits::kCount / heads, "q must have at most ",
                 limits::kCount, " rows (T * H), got ", q.shape[0], " * ", heads);
}

}  // namespace

Problem problem_of(const Checks& checks, const Operands& operands) {
  Problem problem;
  const CacheView& cache = problem.cache = view_of(checks, operands.cache);
  checks.require(cache.values().dim > 0, "cache must hold values, got one of keys alone");
  check_queries(checks, operands, cache);
  const Tensor& q = operands.q;
  problem.tokens = static_cast<int>(q.shape[0]);
  problem.group = static_cast<int>(q.shape[1]) / cache.heads;
  problem.by_group = Divisor(problem.group);
  problem.q = rows_of(q);
  problem.q_rope = rows_of(operands.q_rope);
  if (cache.mla && !operands.q_rope) {
    problem.q_rope = problem.q;
    if (problem.tokens > 0) problem.q_rope.data += int64_t{cache.a.dim} * size_of(q.dtype);
  }

  problem.scale = operands.scale.value_or(1.0F);
  checks.require(std::isfinite(problem.scale), "scale must be finite, got ", problem.scale);

  problem.out.dtype = q.dtype;
  if (operands.out) {
    const std::array dtypes{q.dtype, DType::kFloat32};
    checks.output("out", operands.out, DTypes(dtypes).first(q.dtype == DType::kFloat32 ? 1 : 2),
                  {q.shape[0], q.shape[1], cache.values().dim});
    problem.out = rows_of(operands.out);
  }
  if (operands.lse) checks.output("lse", operands.lse, kFloat32Only, {q.shape[0], q.shape[1]});
  problem.lse = rows_of(operands.lse);
  return problem;
}

void check_shapes(const Checks& checks, const Batch& batch) {
  checks.input("page_table", batch.page_table, kInt32Only, {"B", "max_pages"});
  const int64_t requests = batch.page_table.shape[0];
  checks.range("B of page_table", requests, 0, limits::kCount);
  checks.range("max_pages of page_table", batch.page_table.shape[1], 0, limits::kCount);
  checks.input("kv_lens", batch.kv_lens, kInt32Only, {requests});
  if (batch.query_starts) checks.input("query_starts", batch.query_starts, kInt32Only, {requests + 1});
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
  Extent extent{step.requests * step.tokens_per_request, 0};
  if (batch.query_starts) {
    const HostIndices starts = target.on_host(batch.query_starts);
    checks.require(starts.at(0) == 0, "query_starts[0] must be 0, got ", starts.at(0));
    for (int request = 0; request < step.requests; ++request) {
      checks.range({"query_starts", request + 1}, starts.at(request + 1), starts.at(request), step.tokens);
      const int64_t tokens = starts.at(request + 1) - starts.at(request);
      checks.require(tokens <= max_query_len,
                     "query_starts must give a request at most max_query_len = ", max_query_len,
                     " tokens, got ", tokens, " for request ", request);
    }
    extent.tokens = static_cast<int>(starts.at(step.requests));
  }

  const HostIndices lengths = target.on_host(batch.kv_lens);
  const HostIndices table = target.on_host(batch.page_table);
  for (int request = 0; request < step.requests; ++request) {
    const int64_t keys = lengths.at(request);
    checks.require(keys >= 0 && keys <= step.max_keys, "kv_lens[", request, "] must be from 0 to ",
                   step.max_keys, ", the keys that page_table can hold, got ", keys);
    const auto pages = ceil_div<int64_t>(keys, cache.page_size);
    for (int64_t index = 0; index < pages; ++index) {
      const int64_t page = table.at(index, request);
      checks.require(page >= 0 && page < cache.num_pages, "page_table[", request, ", ", index,
                     "] must be from 0 to ", cache.num_pages - 1, ", got ", page);
      extent.pages = std::max(extent.pages, static_cast<int>(page) + 1);
    }
  }
  return extent;
}

}  // namespace latens
