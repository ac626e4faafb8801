// The portable attention kernel's instantiations.
#include <utility>

#include "cuda/portable/attention/attention.cuh"
#include "cuda/portable/portable.h"
#include "cuda/runtime.h"
#include "formats/widening.h"

namespace latens::portable {
namespace {

constexpr int kSmallDim = 128;
constexpr int kMaxDim = 576;
constexpr int kSharedLimit = 99 * 1024;  // of sm_86, sm_89 and sm_120, the least among supported GPUs

struct Variant {
  const char* name;
  Shape shape;  // type, rows, keys, warps, largest dimension, blocks per SM
};

// Templates take an index into this list, because nvcc cannot launch a kernel templated on a struct.
constexpr Variant kVariants[] = {
    {"portable_bf16_dim128_rows16", {DType::kBFloat16, 16, 64, 4, kSmallDim, 4}},
    {"portable_bf16_dim128_rows64", {DType::kBFloat16, 64, 64, 8, kSmallDim, 2}},
    {"portable_bf16_dim576_rows16", {DType::kBFloat16, 16, 32, 4, kMaxDim, 3}},
    {"portable_bf16_dim576_rows32", {DType::kBFloat16, 32, 32, 8, kMaxDim, 1}},
    {"portable_fp16_dim128_rows16", {DType::kFloat16, 16, 64, 4, kSmallDim, 4}},
    {"portable_fp16_dim128_rows64", {DType::kFloat16, 64, 64, 8, kSmallDim, 2}},
    {"portable_fp16_dim576_rows16", {DType::kFloat16, 16, 32, 4, kMaxDim, 3}},
    {"portable_fp16_dim576_rows32", {DType::kFloat16, 32, 32, 8, kMaxDim, 1}},
};

template <int kIndex>
constexpr Shape kShapeOf = kVariants[kIndex].shape;

template <int kIndex>
__global__ void __launch_bounds__(kShapeOf<kIndex>.threads(), kShapeOf<kIndex>.blocks_per_sm)
    attention_kernel(const __grid_constant__ Problem problem, const __grid_constant__ WorkList work) {
  extern __shared__ __align__(16) std::byte memory[];
  common::start_kernel();
  common::Tasks tasks(
      problem, work,
      common::Member::numbered(static_cast<int>(blockIdx.x), work.tiling, problem.cache.heads));
  for (common::Task task{}; tasks.next(task);) Attention<kShapeOf<kIndex>>(problem, work, task, memory).run();
}

template <int kIndex>
struct Launcher {
  static constexpr Shape kShape = kShapeOf<kIndex>;

  static bool supports(const Problem& problem) {
    const CacheView& cache = problem.cache;
    const Geometry geometry = cache.geometry();
    const int dim = std::max(geometry.key_dim, geometry.value_dim);
    const FormatTraits traits = traits_of(cache.format());
    const bool has_format = traits.bits <= 16 && (geometry.is_latent() || !traits.keys_only);
    const int multiple = !geometry.is_latent() && traits.bits == 16 ? kFragment / 2 : kFragment;
    const bool has_geometry = cache.a.dim % multiple == 0 && cache.b.dim % multiple == 0 && dim <= kMaxDim;
    return has_format && has_geometry && widened(problem.q.dtype) == kShape.type &&
           kShape.max_dim == (dim <= kSmallDim ? kSmallDim : kMaxDim) &&
           SharedState<kShape>::bytes(cache) <= kSharedLimit;
  }

  static Configuration configure(const Problem& problem, int rows) {
    // The limit belongs to the kernel and not to the plan, so it is set to what any plan may need.
    cuda::prepare(attention_kernel<kIndex>, kShape.threads(), kSharedLimit);
    const int bytes = SharedState<kShape>::bytes(problem.cache);
    int blocks_per_sm = 0;
    cuda::check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks_per_sm, attention_kernel<kIndex>,
                                                              kShape.threads(), bytes),
                "occupancy");
    const int workers = blocks_per_sm * cuda::sm_count();
    Tiling tiling = team_tiling({.tile_rows = kShape.rows, .tile_keys = kShape.keys, .item_cost = 2}, workers,
                                problem.cache.heads, rows);
    tiling.flush_floats = blocks(problem, tiling) * Attention<kShape>::FlushScratch::kBlockFloats;
    return {tiling,
            {blocks(problem, tiling), blocks_per_sm, kShape.threads(), static_cast<std::size_t>(bytes)}};
  }

  static void run(const Problem& problem, const WorkList& work, Stream stream) {
    const cuda::Launch launch{.grid = dim3(blocks(problem, work.tiling)),
                              .threads = kShape.threads(),
                              .shared_bytes = SharedState<kShape>::bytes(problem.cache),
                              .stream = stream,
                              .pdl = true};
    cuda::launch(attention_kernel<kIndex>, launch, problem, work);
  }

  static int blocks(const Problem& problem, const Tiling& tiling) {
    return tiling.teams * problem.cache.heads * tiling.row_tiles;
  }
};

template <int... kIndices>
std::span<const AttentionKernel> list(std::integer_sequence<int, kIndices...> /*indices*/) {
  static constexpr AttentionKernel kKernels[] = {{kVariants[kIndices].name, kShapeOf<kIndices>.rows,
                                                  Launcher<kIndices>::supports, Launcher<kIndices>::configure,
                                                  Launcher<kIndices>::run}...};
  return kKernels;
}

}  // namespace

std::span<const AttentionKernel> attention_kernels() {
  return list(std::make_integer_sequence<int, std::size(kVariants)>{});
}

}  // namespace latens::portable
