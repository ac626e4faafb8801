// The parts of attention's workspace.
#pragma once

#include "core/arena.h"
#include "ops/dispatch/target.h"

namespace latens {

inline void lay_out_partials(Arena& arena, const CacheView& cache, const Capacity& capacity, WorkList& work) {
  work.partial_out = arena.take<float>(capacity.partial_rows * cache.heads * cache.value_dim());
  work.partial_lse = arena.take<float>(capacity.partial_rows * cache.heads);
}

inline float* lay_out_flushed(Arena& arena, const Step& step, int64_t floats) {
  return step.max_keys > kUnflushedKeys && floats > 0 ? arena.take<float>(floats) : nullptr;
}

inline void lay_out_list(Arena& arena, const Capacity& capacity, WorkList& work) {
  work.max_slices = static_cast<int>(capacity.slices);
  work.shares = arena.take<int>(work.tiling.teams + 1);
  work.items = arena.take<Item>(capacity.items);
  work.num_slices = arena.take<int>(1);
  work.parts = arena.take<Part>(capacity.slices);
  work.counter = arena.take<unsigned>(1);
}

inline PlannerScratch lay_out_planner(Arena& arena, int requests, const Capacity& capacity) {
  return {static_cast<int>(capacity.units), arena.take<Request>(requests + 1),
          arena.take<Unit>(capacity.units), arena.take<int>(capacity.items),
          static_cast<int>(capacity.items)};
}

inline uint16_t* lay_out_widened(Arena& arena, const Problem& problem, int tokens) {
  return arena.take<uint16_t>(int64_t{tokens} * problem.group * problem.cache.heads *
                              problem.cache.key_dim());
}

// The problem with its E4M3 queries as FP16, in `room`.
inline Problem widen(const Target& target, const Problem& problem, uint16_t* room) {
  const CacheView& cache = problem.cache;
  const int heads = problem.group * cache.heads;
  const int64_t row_bytes = int64_t{2} * cache.key_dim();
  Problem wide = problem;
  wide.q = wide.q_rope = {reinterpret_cast<std::byte*>(room), heads * row_bytes, row_bytes, DType::kFloat16};
  wide.q_rope.data += int64_t{2} * cache.a.dim;
  target.widen({problem.q, wide.q, problem.tokens, heads, cache.a.dim});
  if (cache.is_latent()) target.widen({problem.q_rope, wide.q_rope, problem.tokens, heads, cache.b.dim});
  return wide;
}

}  // namespace latens
