// Chooses a build, and shares its work among threads.
#include "cpu/cpu.h"

#include <omp.h>

#include <array>

#include "cpu/build.h"

namespace latens::cpu {
namespace {

// With fewer values than this, waking threads costs more than it saves.
constexpr int64_t kParallelValues = 1 << 14;

template <class Visit>
void for_each_token(int64_t tokens, int64_t values_per_token, Visit visit) {
#pragma omp parallel for schedule(static) if (tokens > 1 && tokens * values_per_token >= kParallelValues)
  for (int64_t token = 0; token < tokens; ++token) visit(token);
}

int64_t values_per_token(const CacheView& cache) {
  return int64_t{cache.heads} * (cache.a.dim + cache.b.dim);
}

bool supports(const Problem& problem) {
  const Geometry geometry = problem.cache.geometry();
  return geometry.key_dim <= kMaxDim && geometry.value_dim <= kMaxDim;
}

// A team is one thread, which takes all KV heads: it then reads whole pages in order.
Configuration configure(const Problem& /*problem*/, int /*rows*/) {
  const int threads = omp_get_max_threads();
  return {{.tile_rows = kTileRows, .tile_keys = kTileKeys, .teams = threads, .item_cost = 1},
          {.blocks = threads, .blocks_per_sm = 1, .threads_per_block = 1}};
}

void run(const Problem& problem, const WorkList& work, Stream /*stream*/) {
  const auto& build = chosen_table<Build>();
  const int teams = work.tiling.teams;
#pragma omp parallel if (work.shares[teams] > 1)
  {
#pragma omp for schedule(dynamic)
    for (int team = 0; team < teams; ++team) {
      for (int item = work.shares[team]; item < work.shares[team + 1]; ++item) {
        build.attend(problem, work, work.items[item]);
      }
    }
#pragma omp for schedule(static) nowait
    for (int slice = 0; slice < *work.num_slices; ++slice) build.merge_splits(problem, work, slice);
  }
}

}  // namespace

const char* instruction_set() { return kIsaNames.at(static_cast<size_t>(chosen_isa())); }

std::span<const AttentionKernel> attention_kernels() {
  static const std::array kKernels{AttentionKernel{"cpu_baseline", kTileRows, supports, configure, run},
                                   AttentionKernel{"cpu_avx2", kTileRows, supports, configure, run},
                                   AttentionKernel{"cpu_avx512", kTileRows, supports, configure, run},
                                   AttentionKernel{"cpu_avx512_bf16", kTileRows, supports, configure, run}};
  static_assert(std::tuple_size_v<decltype(kKernels)> == kIsaNames.size());
  return {&kKernels.at(static_cast<size_t>(chosen_isa())), 1};
}

void append(const Transfer& transfer, Method method) {
  const auto& build = chosen_table<Build>();
  for_each_token(transfer.tokens, values_per_token(transfer.cache),
                 [&](int64_t token) { build.append(transfer, method, token); });
}

void read(const Transfer& transfer) {
  const auto& build = chosen_table<Build>();
  for_each_token(transfer.tokens, values_per_token(transfer.cache),
                 [&](int64_t token) { build.read(transfer, token); });
}

void merge(const Merge& merge) {
  const auto& build = chosen_table<Build>();
  for_each_token(merge.tokens, int64_t{merge.heads} * merge.dim,
                 [&](int64_t token) { build.merge(merge, token); });
}

}  // namespace latens::cpu
