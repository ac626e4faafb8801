// Chooses a build, and shares its work among threads.
#include "cpu/cpu.h"

#include <omp.h>

#include <cstdlib>
#include <string>
#include <string_view>

#include "cpu/build.h"

namespace latens::cpu {
namespace {

// With fewer values than this, waking threads costs more than it saves.
constexpr int64_t kParallelValues = 1 << 14;

const Build& chosen_build() {
  const char* setting = std::getenv("LATENS_CPU_ISA");
  const std::string_view cap = setting != nullptr && *setting != '\0' ? setting : "avx512";
  if (cap != "baseline" && cap != "avx2" && cap != "avx512") {
    throw Error(Error::Kind::kValue,
                "LATENS_CPU_ISA: expected baseline, avx2 or avx512, got " + std::string(cap));
  }
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask about.
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                          __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512bf16");
  if (has_avx512 && cap == "avx512") return avx512::kBuild;
  if (has_avx2 && cap != "baseline") return avx2::kBuild;
#endif
  return baseline::kBuild;
}

template <class Visit>
void for_each_token(int64_t tokens, int64_t values_per_token, Visit visit) {
#pragma omp parallel for schedule(static) if (tokens > 1 && tokens * values_per_token >= kParallelValues)
  for (int64_t token = 0; token < tokens; ++token) visit(token);
}

int64_t values_per_token(const CacheView& cache) {
  return int64_t{cache.heads} * (cache.a.dim + cache.b.dim);
}

bool supports(const Problem& problem) {
  return problem.cache.key_dim() <= kMaxDim && problem.cache.values().dim <= kMaxDim;
}

// A team is one thread, which takes all KV heads: it then reads whole pages in order.
Configuration configure(const Problem& /*problem*/, int /*rows*/) {
  const int threads = omp_get_max_threads();
  return {{.tile_rows = kTileRows, .tile_keys = kTileKeys, .teams = threads, .item_cost = 1},
          {.blocks = threads, .blocks_per_sm = 1, .threads_per_block = 1}};
}

template <const Build& kChosen>
void run(const Problem& problem, const WorkList& work, Stream /*stream*/) {
  const int teams = work.geometry.teams;
#pragma omp parallel if (work.shares[teams] > 1)
  {
#pragma omp for schedule(dynamic)
    for (int team = 0; team < teams; ++team) {
      for (int item = work.shares[team]; item < work.shares[team + 1]; ++item) {
        kChosen.attend(problem, work, work.items[item]);
      }
    }
#pragma omp for schedule(static) nowait
    for (int slot = 0; slot < *work.num_slots; ++slot) kChosen.merge_splits(problem, work, slot);
  }
}

// A plan keeps the build that it was made with, as its kernel's name says.
template <const Build& kChosen>
std::span<const AttentionKernel> kernels_of() {
  static const AttentionKernel kKernel{kChosen.kernel_name, kTileRows, supports, configure, run<kChosen>};
  return {&kKernel, 1};
}

}  // namespace

const char* instruction_set() { return chosen_build().name; }

std::span<const AttentionKernel> attention_kernels() {
  [[maybe_unused]] const Build& build = chosen_build();
#ifdef __x86_64__
  if (&build == &avx512::kBuild) return kernels_of<avx512::kBuild>();
  if (&build == &avx2::kBuild) return kernels_of<avx2::kBuild>();
#endif
  return kernels_of<baseline::kBuild>();
}

void append(const Transfer& transfer, Method method) {
  const Build& build = chosen_build();
  for_each_token(transfer.tokens, values_per_token(transfer.cache),
                 [&](int64_t token) { build.append(transfer, method, token); });
}

void read(const Transfer& transfer) {
  const Build& build = chosen_build();
  for_each_token(transfer.tokens, values_per_token(transfer.cache),
                 [&](int64_t token) { build.read(transfer, token); });
}

void merge(const Merge& merge) {
  const Build& build = chosen_build();
  for_each_token(merge.tokens, int64_t{merge.heads} * merge.dim,
                 [&](int64_t token) { build.merge(merge, token); });
}

}  // namespace latens::cpu
