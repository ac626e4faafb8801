// FP8 by FP8, NVFP4 by NVFP4 and MXFP4 by MXFP4, whose codes the tensor core reads as they lie. In a
// persistent block, one producer warp loads codes by TMA, four load block scales, one multiplies, and four
// write the tile before.
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/sm100/gemm/accumulator.cuh"
#include "cuda/sm100/gemm/gemm.h"

namespace latens::sm100 {
namespace {

constexpr int kRowBytes = 128;  // of a step

struct Job {
  CUtensorMap features;
  CUtensorMap tokens;
  Gemm gemm;
  int token_tiles;
  int feature_tiles;
  int steps;
};

template <Encoding kEncoding>
struct Shared {
  static constexpr bool kScaled = is_4_bit(kEncoding);
  static constexpr int kThreads = 32 * (kScaled ? 10 : 6);
  static constexpr int kTokens = kScaled ? 128 : 256;  // two tiles of sums must leave room for the scales
  static constexpr int kWords = kScaled ? 2 * kRowBytes / block_of(kEncoding) / 4 : 1;  // of a row's scales

  struct alignas(1024) Stage {
    uint8_t features[4][32][kRowBytes];
    uint8_t tokens[kTokens][kRowBytes];
    uint32_t scales[2][kWords][32][4];
  };

  Stage stages[kScaled ? 6 : 4];
  Channel<kScaled ? 6 : 4> steps;
  Channel<2> sums;
  uint32_t first_column;

  __device__ void init(bool /*paired*/) {
    steps.init(kScaled ? 1 + 4 : 1, 1);
    sums.init(1, 4);
  }
};

template <Encoding kEncoding>
class NativeWarp {
  using Memory = Shared<kEncoding>;
  static constexpr int kTokens = Memory::kTokens;
  static constexpr int kWords = Memory::kWords;

 public:
  __device__ NativeWarp(const Job& job, Memory& shared, uint32_t columns)
      : job_(job), shared_(shared), columns_(columns) {}

  __device__ void run(int warp) {
#pragma unroll 1
    for (int index = static_cast<int>(blockIdx.x); index < job_.token_tiles * job_.feature_tiles;
         index += static_cast<int>(gridDim.x), ++tiles_) {
      const common::TilePlace place(index, job_.token_tiles, job_.feature_tiles);
      const int first_token = place.token_tile * kTokens;
      const int first_group = place.feature_tile * kGroups;
      if (warp < 4) {
        write(warp, first_token, first_group + static_cast<int>(threadIdx.x / 4));
      } else if (warp == 4) {
        multiply();
      } else if (warp == 5) {
        fetch_codes(first_token, first_group);
      } else if constexpr (Memory::kScaled) {
        fetch_scales(warp - 6, first_token, first_group);
      }
    }
    if (warp == 5) shared_.steps.drain(steps_);
  }

 private:
  __device__ void fetch_codes(int first_token, int first_group) {
#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step, ++steps_) {
      auto& stage = shared_.stages[shared_.steps.wait_empty(steps_)];
      ptx::Barrier& full = shared_.steps.full(steps_);
      in_one_lane([&] {
        full.arrive_expecting(sizeof(stage.features) + sizeof(stage.tokens));
#pragma unroll
        for (int quarter = 0; quarter < 4; ++quarter) {
          ptx::tma_load(ptx::shared_address(stage.features[quarter]), &job_.features,
                        {step * kRowBytes, first_group + 8 * quarter, 0, 0}, full, ptx::Eviction::kNormal);
        }
        ptx::tma_load(ptx::shared_address(stage.tokens), &job_.tokens, {step * kRowBytes, first_token, 0, 0},
                      full, ptx::Eviction::kNormal);
      });
    }
  }

  // A checkpoint's scales are row-major, so each thread moves a feature's and a token's into the MMA's order.
  __device__ void fetch_scales(int quarter, int first_token, int first_group) {
    const Gemm& gemm = job_.gemm;
    const uint8_t* rows[] = {
        gemm.w.scales_of(gemm.feature(first_group + 8 * quarter + lane() % 8, 2, lane() / 8)),
        gemm.x.scales_of(min(first_token + 32 * quarter + lane(), gemm.x.rows - 1))};
    const int count = gemm.w.columns / block_of(kEncoding);
#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step, ++steps_) {
      auto& scales = shared_.stages[shared_.steps.wait_empty(steps_)].scales;
#pragma unroll
      for (int i = 0; i < 2 * kWords; ++i) {
        const int first = 4 * (step * kWords + i % kWords);
        ptx::copy_async_ahead<4>(ptx::shared_address(&scales[i / kWords][i % kWords][lane()][quarter]),
                                 rows[i / kWords] + (first < count ? first : 0),
                                 max(min(count - first, 4), 0));
      }
      shared_.steps.full(steps_).hold_for_copies();
      shared_.steps.fill(steps_);
    }
  }

  __device__ void multiply() {
    constexpr ptx::MmaShape kShape{kFeatures, kTokens};
    const uint32_t sums = columns_ + shared_.sums.wait_empty(tiles_) * kTokens;
#pragma unroll 1
    for (int step = 0; step < job_.steps; ++step, ++steps_) {
      const unsigned index = shared_.steps.wait_full(steps_);
      const auto& stage = shared_.stages[index];
      const auto features = ptx::SharedMatrix::swizzled(stage.features);
      const auto tokens = ptx::SharedMatrix::swizzled(stage.tokens);
      const auto scales = [&](int operand, int word) {
        return columns_ + 2 * kTokens + 4 * ((2 * index + operand) * kWords + word);
      };
      if constexpr (Memory::kScaled) ptx::fence_proxy_async();  // the scales came by cp.async
      in_one_lane([&] {
        if constexpr (Memory::kScaled) {
#pragma unroll
          for (int i = 0; i < 2 * kWords; ++i)
            ptx::copy_scales(scales(i / kWords, i % kWords), stage.scales[i / kWords][i % kWords]);
        }
#pragma unroll
        for (int k = 0; k < kRowBytes / 32; ++k) {
          const uint64_t a = features.at(32 * k);
          const uint64_t b = tokens.at(32 * k);
          if constexpr (kEncoding == Encoding::kNVFP4) {
            ptx::mma_nvfp4(kShape, sums, a, b, scales(0, k), scales(1, k), step + k > 0);
          } else if constexpr (kEncoding == Encoding::kMXFP4) {
            ptx::mma_mxfp4(kShape, sums, a, b, scales(0, k / 2), scales(1, k / 2), k % 2, step + k > 0);
          } else {
            ptx::mma(DType::kE4M3, kShape, sums, a, b, step + k > 0);
          }
        }
        ptx::commit(shared_.steps.empty(steps_));
      });
    }
    in_one_lane([&] { ptx::commit(shared_.sums.full(tiles_)); });
  }

  __device__ void write(int warp, int first_token, int group) {
    const Gemm& gemm = job_.gemm;
    const common::Epilogue epilogue(gemm, group, 1.0F);
    const uint32_t sums = columns_ + shared_.sums.wait_full(tiles_) * kTokens;
    visit_sums(sums, warp, first_token, min(kTokens, gemm.x.rows - first_token),
               [&](const int (&tokens)[4], float4(&fours)[4]) {
                 if (group < gemm.tiles(2)) epilogue.write(tokens, fours);
               });
    shared_.sums.release(tiles_);
  }

  const Job& job_;
  Memory& shared_;
  uint32_t columns_;
  unsigned tiles_ = 0;  // that this warp has passed
  unsigned steps_ = 0;
};

template <Encoding kEncoding>
__global__ void __launch_bounds__(Shared<kEncoding>::kThreads, 1)
    native_gemm(const __grid_constant__ Job job) {
  auto& shared = common::shared_memory<Shared<kEncoding>>();
  run_block(shared, false, [&](int warp, uint32_t columns) {
    ptx::wait_for_prior_kernel();
    ptx::let_next_kernel_start();
    NativeWarp<kEncoding>(job, shared, columns).run(warp);
  });
}

template <Encoding kEncoding>
void launch(const Gemm& gemm, Stream stream) {
  using Memory = Shared<kEncoding>;
  // A box of features is eight groups' first, then their second, third and fourth.
  const int width = gemm.gated() ? 2 : 4;
  const int half = gemm.gated() ? gemm.out.columns : 2;
  const Job job{
      common::make_matrix_tensor_map(gemm.w, {{gemm.w.rows / 4, width, 8}, {2, 1, 2}, {2, half, 2}}),
      common::make_matrix_tensor_map(gemm.x, {{gemm.x.rows, 1, Memory::kTokens}, {1, 1, 1}, {1, 1, 1}}),
      gemm,
      ceil_div(gemm.x.rows, Memory::kTokens),
      gemm.tiles(kFeatures / 2),
      static_cast<int>(ceil_div<int64_t>(gemm.w.row_bytes(), kRowBytes))};
  cuda::prepare(native_gemm<kEncoding>, Memory::kThreads, kBlockBytes<Memory>);
  const dim3 grid(std::min(cuda::sm_count(), job.token_tiles * job.feature_tiles));
  cuda::launch(native_gemm<kEncoding>, {grid, Memory::kThreads, kBlockBytes<Memory>, stream, /*pdl=*/true},
               job);
}

}  // namespace

bool suits_native(const Gemm& gemm) {
  constexpr int kLeastTokens = 65;  // with fewer, memory sets the pace, and the tiled GEMM can split K
  const auto copyable = [](const MatrixView& matrix) {
    return matrix.columns > 0 && common::suits_tma(codes_of(matrix)) && scales_of(matrix).is_aligned(4);
  };
  return gemm.x.encoding == gemm.w.encoding && is_quantized(gemm.w.encoding) && copyable(gemm.x) &&
         copyable(gemm.w) && gemm.w.rows % 4 == 0 && gemm.x.rows >= kLeastTokens;
}

void multiply_native(const Gemm& gemm, Stream stream) {
  if (gemm.w.encoding == Encoding::kNVFP4) return launch<Encoding::kNVFP4>(gemm, stream);
  if (gemm.w.encoding == Encoding::kMXFP4) return launch<Encoding::kMXFP4>(gemm, stream);
  launch<Encoding::kFP8>(gemm, stream);
}

}  // namespace latens::sm100
