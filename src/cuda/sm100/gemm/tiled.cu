// The tiled GEMM on Blackwell. Four warps dequantize weights into tensor memory, where the MMA reads them, so
// dequantized weights never cross shared memory. One producer warp loads the tokens' image, and one
// multiplies.
#include "cuda/common/gemm/tiled_gemm.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/sm100/gemm/accumulator.cuh"
#include "cuda/sm100/gemm/gemm.h"

namespace latens::sm100 {
namespace {

constexpr int kThreads = ptx::kWarpgroup + 2 * 32;
constexpr int kMostTokens = 128;

template <class Weights>
struct Shared {
  static constexpr Encoding kEncoding = Weights::kEncoding;
  static constexpr int kValues = step_values(kEncoding);
  static constexpr int kDepth = 10;

  // As common::GroupFetch fills it.
  struct Stage {
    uint4 chunks[4][kFeatures];
    uint8_t scales[kFeatures][larger(step_scales(kEncoding), 1)];
  };

  common::Operand<kMostTokens, kValues> tokens[4];
  Stage codes[kDepth];
  Channel<4> steps;  // of tokens here, and of dequantized weights in tensor memory
  Channel<1> sums;
  uint32_t first_column;

  __device__ void init(bool /*paired*/) {
    steps.init(1 + 4, 1);
    sums.init(1, 1);
  }

  __device__ static uint32_t weights(uint32_t columns, unsigned stage) {
    return columns + kMostTokens + stage * (kValues / 2);
  }
};

template <class Weights>
__device__ __forceinline__ void dequantize(const TiledGemm& job, Shared<Weights>& shared, uint32_t columns,
                                           int warp, int group, int first_step, int steps) {
  constexpr int kDepth = Shared<Weights>::kDepth;
  const int quad = lane() % 4;
  common::GroupFetch<Shared<Weights>> weights(job, group,
                                              first_step < job.steps ? first_step : first_step - job.steps);
#pragma unroll 1
  for (int step = 1 - kDepth; step < steps; ++step) {
    __syncwarp();  // a quad reads each other's scales
    const int ahead = step + kDepth - 1;
    if (ahead < steps) weights.next(shared.codes[ahead % kDepth]);
    ptx::commit_copies();
    if (step < 0) continue;
    ptx::wait_for_copies<kDepth - 1>();
    const auto& codes = shared.codes[step % kDepth];
    const uint32_t to = shared.weights(columns, shared.steps.wait_empty(step));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[8 * Weights::kOctets];
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int feature = 2 * half + row;
        const uint4 words = codes.chunks[feature][threadIdx.x];
        const uint32_t chunk[] = {words.x, words.y, words.z, words.w};
        const uint32_t factors = Weights::factors(
            Weights::load_scales(&codes.scales[threadIdx.x - quad + feature][quad * Weights::kScaleBytes]));
#pragma unroll
        for (int i = 0; i < 4 * Weights::kOctets; ++i)
          pairs[2 * i + row] = Weights::pair(chunk, factors, i / 4, i % 4);
      }
      ptx::store_operand(ptx::in_quarter(to, warp, half), pairs);
    }
    shared.steps.fill(step);
  }
}

template <class Weights>
__device__ __forceinline__ void multiply(Shared<Weights>& shared, uint32_t columns, int tokens, int steps) {
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    const unsigned stage = shared.steps.wait_full(step);
    const auto image = ptx::SharedMatrix::plain(&shared.tokens[stage], 16 * tokens, 128);
    in_one_lane([&] {
#pragma unroll
      for (int slice = 0; slice < 2 * Weights::kOctets; ++slice) {
        ptx::mma(Weights::kType, {kFeatures, tokens}, columns, shared.weights(columns, stage) + 8 * slice,
                 image.at(32 * tokens * slice), step + slice > 0);
      }
      ptx::commit(shared.steps.empty(step));
    });
  }
  in_one_lane([&] { ptx::commit(shared.sums.full(0)); });
}

__device__ __forceinline__ void write(const TiledGemm& job, uint32_t columns, int warp, int group,
                                      int first_token) {
  const common::Epilogue epilogue(job.gemm, group, job.factor);
  const int count = min(job.tile_tokens, job.gemm.x.rows - first_token);
  visit_sums(columns, warp, first_token, count, [&](const int (&tokens)[4], float4(&sums)[4]) {
    if (group >= job.groups()) return;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (job.steps == 0) sums[i] = {};  // no MMA has written them
      if (job.splits > 1 && tokens[i] < job.gemm.x.rows)
        *reinterpret_cast<float4*>(job.partial(static_cast<int>(blockIdx.y), tokens[i], group)) = sums[i];
    }
    if (job.splits == 1) epilogue.write(tokens, sums);
  });
}

template <class Weights>
__global__ void __launch_bounds__(kThreads, 1) tiled_gemm(const __grid_constant__ TiledGemm job) {
  auto& shared = common::shared_memory<Shared<Weights>>();
  run_block(shared, false, [&](int warp, uint32_t columns) {
    const common::TilePlace place(static_cast<int>(blockIdx.x), job.token_tiles, job.feature_tiles);
    const int split = static_cast<int>(blockIdx.y);
    const int first_step = job.all_steps() * split / job.splits;
    const int steps = job.all_steps() * (split + 1) / job.splits - first_step;
    ptx::wait_for_prior_kernel();
    ptx::let_next_kernel_start();
    if (warp < 4) {
      const int group = place.feature_tile * kGroups + static_cast<int>(threadIdx.x / 4);
      dequantize(job, shared, columns, warp, group, first_step, steps);
      shared.sums.wait_full(0);
      write(job, columns, warp, group, place.token_tile * job.tile_tokens);
    } else if (warp == 4) {
      multiply(shared, columns, job.tile_tokens, steps);
    } else {
      const int bytes = 2 * job.tile_tokens * Shared<Weights>::kValues;
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        const uint32_t to = ptx::shared_address(&shared.tokens[shared.steps.wait_empty(step)]);
        in_one_lane([&] {
          shared.steps.full(step).arrive_expecting(bytes);
          ptx::tma_load_1d(to, job.image_of(place.token_tile, first_step + step), bytes,
                           shared.steps.full(step), ptx::Eviction::kNormal);
        });
      }
      shared.steps.drain(steps);
    }
  });
}

}  // namespace

TiledKernel tiled_kernel(const Gemm& gemm) {
  return common::with_dequantizer(gemm, [&]<class Weights>(Weights) {
    constexpr int kBytes = kBlockBytes<Shared<Weights>>;
    const auto run = [](const TiledGemm& job, Stream stream) {
      const dim3 grid(job.token_tiles * job.feature_tiles, job.splits);
      cuda::launch(tiled_gemm<Weights>, {grid, kThreads, kBytes, stream, /*pdl=*/true}, job);
    };
    cuda::prepare(tiled_gemm<Weights>, kThreads, kBytes);
    return TiledKernel{std::min(round_up(gemm.x.rows, 16), kMostTokens), kFeatures, cuda::sm_count(),
                       Weights::kFactor, run};
  });
}

}  // namespace latens::sm100
