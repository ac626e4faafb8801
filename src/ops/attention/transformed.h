// What a call on a cache with a transform adds: its scratch, and the problem that its attention kernel gets.
#pragma once

#include "core/arena.h"
#include "problems/transform/attention.h"

namespace latens {

// FP16 holds transformed queries better than BF16, and every kernel for a quantized cache takes it.
inline DType transformed_query_type(DType given) {
  return given == DType::kFloat32 ? DType::kFloat32 : DType::kFloat16;
}

inline transform::Scratch lay_out_transformed(Arena& arena, const Problem& problem) {
  const CacheView& cache = problem.cache;
  const int64_t heads = int64_t{problem.group} * cache.heads;
  const auto rows = [&](int64_t dim, DType dtype = DType::kFloat32) {
    const int64_t bytes = dim * size_of(dtype);
    return Rows{arena.take<std::byte>(problem.tokens * heads * bytes), heads * bytes, bytes, dtype};
  };
  return {rows(cache.key_dim(), transformed_query_type(problem.q.dtype)),
          rows(cache.key_dim() / kRun),
          rows(cache.key_dim() / kRun),
          arena.take<int>(problem.tokens),
          rows(cache.is_latent() ? cache.value_dim() : 0),
          rows(1)};
}

// Before there is scratch, this still serves to choose a kernel.
inline Problem inner_problem(Problem problem, const TransformedCache& cache,
                             const transform::Scratch& scratch) {
  if (!cache.transform) return problem;
  const DType dtype = transformed_query_type(problem.q.dtype);
  problem.q = scratch.queries;
  problem.q.dtype = dtype;
  problem.q_rope = problem.q;
  if (problem.q.data != nullptr) problem.q_rope.data += int64_t{size_of(dtype)} * cache.view.a.dim;
  problem.q_scale = {};
  if (cache.view.is_latent()) problem.out = scratch.out;
  problem.lse = scratch.lse;
  problem.empty_lse = -kInfinity;
  problem.sinks = nullptr;
  problem.first_key = cache.residuals ? 1 : 0;
  if (problem.softcap > 0 && cache.transform.mean != nullptr) {
    problem.offsets = scratch.offsets;
    problem.offset_terms = cache.transform.key_dim / kRun;
  }
  return problem;
}

}  // namespace latens
