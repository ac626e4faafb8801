// `linear` for more than a few tokens, on mma.sync. Features are the tensor cores' rows, dequantized in
// registers, and tokens their columns.
#include "cuda/common/gemm/tiled_gemm.cuh"
#include "cuda/portable/gemm/gemm.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/pdl.cuh"

namespace latens::portable {
namespace {

constexpr int kThreads = 128;
constexpr int kRingBytes = 80 * 1024;  // two blocks on an A100, and one on any GPU

template <int kTokens, Encoding kEncoding_>
struct Ring {
  static constexpr Encoding kEncoding = kEncoding_;

  struct Stage {
    common::Operand<kTokens, step_values(kEncoding)> tokens;
    uint4 chunks[4][kThreads];
    uint8_t scales[kThreads][larger(step_scales(kEncoding), 1)];  // a row for each feature
  };

  static constexpr int kStages = smaller(kRingBytes / int{sizeof(Stage)}, 8);
  static_assert(kStages >= 3 && kStages * sizeof(Stage) >= sizeof(float) * kTokens * kThreads);

  Stage stages[kStages];
};

template <class Tokens>
__device__ __forceinline__ void fetch_tokens(Tokens& to, const uint32_t* image, int step) {
  const uint32_t* from = image + step * (sizeof(to) / 4);
#pragma unroll
  for (int first = 0; first < static_cast<int>(sizeof(to)); first += 16 * kThreads) {
    const uint32_t byte = first + 16 * threadIdx.x;
    if (byte < sizeof(to))
      ptx::copy_async_or_zero<16>(ptx::shared_address(&to) + byte, from + byte / 4, true);
  }
}

template <int kTokens, class Weights>
__device__ __forceinline__ void multiply(float (&sums)[2][kTokens / 2],
                                         const typename Ring<kTokens, Weights::kEncoding>::Stage& stage) {
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t quad = threadIdx.x % 4;
  alignas(16) uint32_t chunks[4][4];
  uint32_t factors[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<uint4*>(chunks[i]) = stage.chunks[i][threadIdx.x];
    factors[i] = Weights::factors(
        Weights::load_scales(&stage.scales[threadIdx.x - quad + i][quad * Weights::kScaleBytes]));
  }
#pragma unroll
  for (int slice = 0; slice < 2 * Weights::kOctets; ++slice) {  // of 16 columns
    uint32_t pairs[2][4];
    Weights::slice(pairs[0], chunks, factors, slice);
    Weights::slice(pairs[1], chunks + 2, factors + 2, slice);
#pragma unroll
    for (int first = 0; first < kTokens; first += 16) {
      uint32_t columns[4];
      ptx::load_matrices(columns,
                         ptx::shared_address(
                             stage.tokens.pairs[2 * slice + lane / 8 % 2][first + lane / 16 * 8 + lane % 8]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma_16x8x16<Weights::kType>(reinterpret_cast<float (&)[4]>(sums[i % 2][first / 2 + i / 2 * 4]),
                                         pairs[i % 2], columns[i / 2 * 2], columns[i / 2 * 2 + 1]);
      }
    }
  }
}

// Sums take the ring's place, each thread's apart, so that the loop which writes them need not be unrolled.
template <int kTokens>
__device__ __forceinline__ void write(const TiledGemm& job, const float (&sums)[2][kTokens / 2],
                                      int token_tile, int group) {
  auto& parked = common::shared_memory<float4[kTokens / 4][kThreads]>();
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) parked[i][threadIdx.x] = common::held_sums(sums, i);
  const int first_token = token_tile * kTokens;
  const int count = min(kTokens, job.gemm.x.rows - first_token);
  const auto token_of = [&](int i) { return first_token + common::held_token(i); };
  if (job.splits > 1) {
#pragma unroll 4
    for (int i = 0; i < kTokens / 4; ++i) {
      if (token_of(i) >= first_token + count) continue;
      *reinterpret_cast<float4*>(job.partial(static_cast<int>(blockIdx.y), token_of(i), group)) =
          parked[i][threadIdx.x];
    }
    return;
  }
  const common::Epilogue epilogue(job.gemm, group, job.factor);
#pragma unroll 1
  for (int i = 0; 4 * i < count; i += 4) {
    const int tokens[] = {token_of(i), token_of(i) + 1, token_of(i) + 8, token_of(i) + 9};
    float4 fours[] = {parked[i][threadIdx.x], parked[i + 1][threadIdx.x], parked[i + 2][threadIdx.x],
                      parked[i + 3][threadIdx.x]};
    epilogue.write(tokens, fours);
  }
}

template <int kTokens, class Weights>
__global__ void __launch_bounds__(kThreads, 2) tiled_gemm(const __grid_constant__ TiledGemm job) {
  using Shared = Ring<kTokens, Weights::kEncoding>;
  constexpr int kStages = Shared::kStages;
  auto& ring = common::shared_memory<Shared>().stages;
  const common::TilePlace place(static_cast<int>(blockIdx.x), job.token_tiles, job.feature_tiles);
  const int split = static_cast<int>(blockIdx.y);
  const int first_step = job.all_steps() * split / job.splits;
  const int steps = job.all_steps() * (split + 1) / job.splits - first_step;
  const int group = place.feature_tile * (kThreads / 4) + static_cast<int>(threadIdx.x / 4);
  const int first_in_pass = first_step < job.steps ? first_step : first_step - job.steps;
  common::GroupFetch<Shared> weights(job, group, first_in_pass);
  const uint32_t* image = job.image_of(place.token_tile, first_step);
  const auto fill = [&](int step, int stage) {
    if (step < steps) {
      fetch_tokens(ring[stage].tokens, image, step);
      weights.next(ring[stage]);
    }
    ptx::commit_copies();
  };
  if (place.token_tile == 0) {
    const int feature = job.gemm.feature(group, 2, static_cast<int>(threadIdx.x % 4));
    common::prefetch_feature<Weights::kEncoding>(job.gemm.w, feature, first_in_pass,
                                                 min(steps, job.early_steps));
  }
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fill(step, step);
  float sums[2][kTokens / 2] = {};
  common::RingCursor<kStages> cursor;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();  // it also says that every warp is done with the previous stage
    fill(step + kStages - 1, (cursor.stage == 0 ? kStages : cursor.stage) - 1);
    multiply<kTokens, Weights>(sums, ring[cursor.stage]);
  }
  __syncthreads();
  if (group < job.groups()) write<kTokens>(job, sums, place.token_tile, group);
}

template <int kTokens, class Weights>
TiledKernel kernel_of() {
  constexpr int kBytes = sizeof(Ring<kTokens, Weights::kEncoding>);
  const auto run = [](const TiledGemm& job, Stream stream) {
    const dim3 grid(job.token_tiles * job.feature_tiles, job.splits);
    cuda::launch(tiled_gemm<kTokens, Weights>, {grid, kThreads, kBytes, stream, /*pdl=*/true}, job);
  };
  const int per_sm = cuda::prepare(tiled_gemm<kTokens, Weights>, kThreads, kBytes);
  return {kTokens, kThreads, per_sm * cuda::sm_count(), Weights::kFactor, run};
}

}  // namespace

TiledKernel tiled_kernel(const Gemm& gemm) {
  return common::with_dequantizer(gemm, [&]<class Weights>(Weights) {
    return gemm.x.rows <= 16 ? kernel_of<16, Weights>() : kernel_of<64, Weights>();
  });
}

}  // namespace latens::portable
