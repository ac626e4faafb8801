// FP8 tokens times FP8 features on the FP8 tensor cores, for large GEMMs. A persistent block takes tiles
// of 256 features by 128 tokens, and the two blocks of a cluster share the features. One producer warp loads
// by TMA, and two consumer warpgroups take turns to multiply and to add their short sums to float32 ones, as
// in DeepGEMM.
#include "cuda/common/gemm/epilogue.cuh"
#include "cuda/common/layout.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime.h"
#include "cuda/sm90/gemm/gemm.h"

namespace latens::sm90 {
namespace {

constexpr int kTokens = 128;
constexpr int kGroups = 64;  // of four features
constexpr int kDepth = 128;
constexpr int kStages = 4;
constexpr int kWarps = 8;  // that multiply
constexpr int kThreads = 32 * kWarps + ptx::kWarpgroup;

struct Stage {
  // A warp's 16 rows are one feature of each of its eight groups, and then the next. So each thread sums a
  // group.
  uint8_t features[2][kWarps][16][kDepth];
  uint8_t tokens[kTokens][kDepth];
};

struct Shared {
  Stage stages[kStages];
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];  // counts the warps of both blocks
};

struct Job {
  CUtensorMap features;
  CUtensorMap tokens;
  Gemm gemm;  // without the tokens' scales
  const float* token_scales;
  int token_pairs;  // of tiles
  int feature_tiles;
  int steps;
};

// Calls visit(first token, first group) for each of the block's tiles.
template <class Visit>
__device__ __forceinline__ void for_each_tile(const Job& job, Visit visit) {
  const int block = static_cast<int>(blockIdx.x);
#pragma unroll 1
  for (int index = block / 2; index < job.token_pairs * job.feature_tiles;
       index += static_cast<int>(gridDim.x / 2)) {
    const common::TilePlace place(index, job.token_pairs, job.feature_tiles);
    visit((2 * place.token_tile + block % 2) * kTokens, place.feature_tile * kGroups);
  }
}

// Each block brings its own tokens, and half of the features for both.
__device__ __forceinline__ void fetch(const Job& job, Shared& shared) {
  const int half = static_cast<int>(blockIdx.x % 2);
  common::RingCursor<kStages> cursor;
  for_each_tile(job, [&](int first_token, int first_group) {
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      Stage& stage = shared.stages[cursor.stage];
      ptx::Barrier& full = shared.full[cursor.stage];
      shared.empty[cursor.stage].wait(cursor.phase ^ 1);
      full.arrive_expecting(sizeof(Stage));
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        ptx::tma_load_multicast(ptx::shared_address(stage.features[half][warp]), &job.features,
                                {step * kDepth, first_group + 8 * warp, 0, half}, full,
                                ptx::Eviction::kNormal);
      }
      ptx::tma_load(ptx::shared_address(stage.tokens), &job.tokens, {step * kDepth, first_token, 0, 0}, full,
                    ptx::Eviction::kNormal);
    }
  });
}

__device__ __forceinline__ void write(const Job& job, const float (&sums)[2][kTokens / 2], int first_token,
                                      int group) {
  if (group >= job.gemm.tiles(2)) return;
  const common::Epilogue epilogue(job.gemm, group, 1.0F);
  float scales[kTokens / 4];
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i)
    scales[i] = job.token_scales[min(first_token + common::held_token(i), job.gemm.x.rows - 1)];
#pragma unroll
  for (int first = 0; first < kTokens / 4; first += 4) {
    int tokens[4];
    float4 fours[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 four = common::held_sums(sums, first + i);
      const float scale = scales[first + i];
      tokens[i] = first_token + common::held_token(first + i);
      fours[i] = {four.x * scale, four.y * scale, four.z * scale, four.w * scale};
    }
    epilogue.write(tokens, fours);
  }
}

__device__ __forceinline__ void multiply(const Job& job, Shared& shared, int warp) {
  const auto swizzled = [](const void* rows) {
    return ptx::Matrix(ptx::shared_address(rows), 16, 8 * kDepth, true);
  };
  common::RingCursor<kStages> cursor;
  for_each_tile(job, [&](int first_token, int first_group) {
    float sums[2][kTokens / 2] = {};
    float short_sums[kTokens / 2] = {};
#pragma unroll 1
    for (int step = 0; step < job.steps; ++step, cursor.advance()) {
      const Stage& stage = shared.stages[cursor.stage];
      shared.full[cursor.stage].wait(cursor.phase);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const ptx::Matrix features = swizzled(stage.features[half][warp / 4 * 4]);
        const ptx::Matrix tokens = swizzled(stage.tokens);
        ptx::pin(short_sums);
        ptx::wgmma_fence();
        ptx::wgmma<DType::kE4M3, false, true>(short_sums, features, tokens);
#pragma unroll
        for (int byte = 32; byte < kDepth; byte += 32)
          ptx::wgmma<DType::kE4M3>(short_sums, features + byte, tokens + byte);
        ptx::wgmma_commit();
        ptx::wgmma_wait<0>();
        ptx::pin(short_sums);
        if (half == 1 && threadIdx.x % 32 < 2) shared.empty[cursor.stage].arrive_in_block(threadIdx.x % 32);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) sums[half][i] += short_sums[i];
      }
    }
    write(job, sums, first_token, first_group + static_cast<int>(threadIdx.x / 4));
    __syncwarp();
  });
}

__global__ void __launch_bounds__(kThreads, 1) fp8_gemm(const __grid_constant__ Job job) {
  Shared& shared = common::shared_memory<Shared>();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(1);
    shared.empty[threadIdx.x].init(2 * kWarps);
    ptx::fence_proxy_async();
  }
  ptx::cluster_sync();
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  const int warp = ptx::warp_index();
  if (warp < kWarps) {
    ptx::grow_registers<240>();
    multiply(job, shared, warp);
  } else {
    ptx::shrink_registers<24>();
    if (threadIdx.x == 32 * kWarps) fetch(job, shared);
    __syncwarp();
  }
  ptx::cluster_sync();  // a block's barriers must outlive the other's arrivals
}

int token_pairs(const Gemm& gemm) { return ceil_div(gemm.x.rows, 2 * kTokens); }
int clusters(int sms) { return sms / 2; }

}  // namespace

bool suits_fp8_cores(const Gemm& gemm, int sms) {
  const auto copyable = [](const MatrixView& matrix) {
    return matrix.encoding == Encoding::kFP8 && common::suits_tma(matrix);
  };
  // With half of the GPU idle, 16-bit tensor cores and splits are as fast.
  return copyable(gemm.x) && copyable(gemm.w) && gemm.w.rows % 4 == 0 && gemm.x.rows > kTokens &&
         2 * int64_t{token_pairs(gemm)} * gemm.tiles(2 * kGroups) >= clusters(sms);
}

void multiply_fp8(const Gemm& gemm, Stream stream) {
  const MatrixView& w = gemm.w;
  const MatrixView& x = gemm.x;
  const int width = gemm.gated() ? 2 : 4;
  const int half = gemm.gated() ? gemm.out.columns : 2;
  Job job{common::make_matrix_tensor_map(w, {{w.rows / 4, width, 8}, {2, 1, 2}, {2, half, 1}}),
          common::make_matrix_tensor_map(x, {{x.rows, 1, kTokens}}),
          gemm,
          gemm.x.row_scales,
          token_pairs(gemm),
          gemm.tiles(2 * kGroups),
          ceil_div(gemm.w.columns, kDepth)};
  job.gemm.x.row_scales = nullptr;
  cuda::prepare(fp8_gemm, kThreads, sizeof(Shared));
  const dim3 grid(2 * std::min(clusters(cuda::sm_count()), job.token_pairs * job.feature_tiles));
  cuda::launch(fp8_gemm, {grid, kThreads, sizeof(Shared), stream, /*pdl=*/true, /*cluster=*/2}, job);
}

}  // namespace latens::sm90
