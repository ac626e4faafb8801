// `linear` for up to 8 tokens, in one launch. Weights go straight from memory to registers. A block takes 16
// or 32 features, and its warps share out K.
#include <algorithm>

#include "cuda/common/gemm/dequantize.cuh"
#include "cuda/portable/gemm/gemm.h"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = 32 * kWarps;

template <int kTokens_>
struct Skinny {
  static constexpr int kTokens = kTokens_;
  // The MMA has 8 columns. With fewer tokens, they hold those of this many steps side by side, and only a
  // step's own columns of its product count. That spares most of the loads of x.
  static constexpr int kFold = 8 / kTokens;
  static constexpr int kRows = kFold > 1 ? 2 : 4;  // of a thread
  static constexpr int kFeatures = 8 * kRows;
  static constexpr int kSteps = 8 / kRows;  // that a warp loads at once
  static constexpr int kBlocksPerSm = kFold > 1 ? 3 : 2;

  using Sums = float[kRows / 2][4];

  __device__ static int feature(const Gemm& gemm, int index) {
    return gemm.feature(static_cast<int>(blockIdx.x), kFeatures / 2, index);
  }
};

// A thread's part of the steps that its warp loads at once.
template <class Config, class Weights>
class Batch {
  static constexpr int kFold = Config::kFold;
  static constexpr int kRows = Config::kRows;
  static constexpr int kSteps = Config::kSteps;

 public:
  // Loads from chunk `first` of rows that have `chunks`. Addresses are worked out anew, to spare registers.
  __device__ Batch(const Gemm& gemm, uint32_t first, uint32_t chunks) {
    const uint32_t lane = ptx::fresh_lane();
    const uint32_t chunk = first + lane % 4;
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const int feature = Config::feature(gemm, static_cast<int>(lane / 4 + 8 * row));
      const std::byte* codes = gemm.w.codes_of(feature) + uint64_t{chunk} * kChunkBytes;
      const uint8_t* scales = gemm.w.scales_of(feature) + chunk * Weights::kScaleBytes;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const bool inside = chunk + 4 * step < chunks;
        ptx::load_once_or_zero(chunks_[step][row], codes + step * kStepBytes, inside);
        scale_bytes_[step][row] = inside ? Weights::load_scales(scales + 4 * step * Weights::kScaleBytes) : 0;
      }
    }
    const int token = min(static_cast<int>(lane / 4 / kFold), gemm.x.rows - 1);
    const uint32_t folded = chunk + lane / 4 % kFold * 4;
    const uint4* octets = reinterpret_cast<const uint4*>(gemm.x.codes_of(token)) + folded * Weights::kOctets;
#pragma unroll
    for (int step = 0; step < kSteps; step += kFold) {
#pragma unroll
      for (int octet = 0; octet < Weights::kOctets; ++octet) {
        *reinterpret_cast<uint4*>(octets_[step / kFold][octet]) =
            folded + 4 * step < chunks ? octets[4 * step * Weights::kOctets + octet] : uint4{};
      }
    }
  }

  __device__ void add_to(typename Config::Sums& sums) const {
    const int lane = ptx::fresh_lane();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      typename Config::Sums folded = {};
#pragma unroll
      for (int slice = 0; slice < 2 * Weights::kOctets; ++slice)
        multiply(kFold > 1 ? folded : sums, step, slice);
      // A thread's two columns are of one token, and share a sum.
      if (kFold > 1 && 2 * lane % kFold == step / 2 * 2) {
        sums[0][0] += folded[0][step % 2];
        sums[0][2] += folded[0][step % 2 + 2];
      }
    }
  }

 private:
  // A slice is 16 columns.
  __device__ __forceinline__ void multiply(typename Config::Sums& sums, int step, int slice) const {
    const int octet = slice / 2;
    const int first = slice % 2 * 2;
    const auto column = [&](int i) {
      return common::matching_pair(Weights::kEncoding, octets_[step / kFold][octet], first + i);
    };
#pragma unroll
    for (int row = 0; row < kRows; row += 2) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t factors = Weights::factors(scale_bytes_[step][row + i % 2]);
        pairs[i] = Weights::pair(chunks_[step][row + i % 2], factors, octet, first + i / 2);
      }
      ptx::mma_16x8x16<Weights::kType>(sums[row / 2], pairs, column(0), column(1));
    }
  }

  uint32_t chunks_[kSteps][kRows][4];
  uint32_t scale_bytes_[kSteps][kRows];
  alignas(16) uint32_t octets_[kSteps / kFold][Weights::kOctets][4];
};

// Sums over the warps in a fixed order, with a thread for each token and feature.
template <class Config>
__device__ __forceinline__ void finish(const Gemm& gemm, const typename Config::Sums& sums, float factor,
                                       const float (&scales)[Config::kFeatures]) {
  constexpr int kFold = Config::kFold;
  constexpr int kFeatures = Config::kFeatures;
  constexpr int kHalf = kFeatures / 2;
  __shared__ float partials[kWarps][8][kFeatures + 4];  // padded against bank conflicts
  const int lane = ptx::fresh_lane();
#pragma unroll
  for (int i = 0; i < 2 * Config::kRows; ++i)
    partials[threadIdx.x / 32][lane % 4 * 2 + i % 2][lane / 4 + i / 2 * 8] = sums[i / 4][i % 4];
  ptx::wait_for_async_copies();
  __syncthreads();
  const int token = static_cast<int>(threadIdx.x / kFeatures);
  if (token >= Config::kTokens) return;  // whole warps
  const int index = lane % kFeatures;

  float sum = 0;
#pragma unroll
  for (int i = 0; i < kWarps * kFold; i += kFold > 1 ? 2 : 1)
    sum += partials[i / kFold][token * kFold + i % kFold][index];
  const float scale = gemm.w.row_scales != nullptr ? scales[index] : 1.0F;
  const float value = fmaf(sum * factor, scale, gemm.bias_of(Config::feature(gemm, index)));
  const float up = __shfl_down_sync(~0U, value, kHalf);
  const int column = gemm.column(static_cast<int>(blockIdx.x), kHalf, index);
  if (token < gemm.x.rows && column < gemm.out.columns && (!gemm.gated() || index < kHalf)) {
    gemm.write(token, column, gemm.activated(value, up));
  }
}

template <class Config, class Weights>
__global__ void __launch_bounds__(kThreads, Config::kBlocksPerSm)
    skinny_gemm(const __grid_constant__ Gemm gemm, int early_steps) {
  __shared__ float row_scales[Config::kFeatures];
  const MatrixView& w = gemm.w;
  // A warp prefetches for one lane at a time, so these are spread over all of them.
  constexpr int kApart = kThreads / Config::kFeatures;
  const bool leads = threadIdx.x % kApart == 0;
  const int index = static_cast<int>(threadIdx.x / kApart);
  const int feature = Config::feature(gemm, index);
  if (leads) common::prefetch_feature<Weights::kEncoding>(w, feature, 0, early_steps);
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();

  // Read at the end, a row's scale would add a trip to memory.
  if (leads && w.row_scales != nullptr)
    ptx::copy_async_or_zero<4>(ptx::shared_address(&row_scales[index]),
                               w.row_scales + (w.per_row ? feature : 0), true);
  constexpr uint32_t kChunks = 4 * Config::kSteps;  // in a batch
  const uint32_t chunks = w.columns / (8U * Weights::kOctets);
  typename Config::Sums sums = {};
#pragma unroll 1
  for (uint32_t round = 0; round < chunks; round += kWarps * kChunks) {
    const uint32_t first = round + ptx::warp_index() * kChunks;
    const Batch<Config, Weights> batch(gemm, first, chunks);
    __syncthreads();  // or ptxas moves loads down to where they are used, and few are in flight
    if (first < chunks) batch.add_to(sums);
  }
  finish<Config>(gemm, sums, Weights::kFactor, row_scales);
}

template <class Config>
void launch(const Gemm& gemm, Stream stream) {
  const int tiles = gemm.tiles(Config::kFeatures / 2);
  const int resident = std::min(tiles, Config::kBlocksPerSm * cuda::sm_count());
  const int early_steps = kEarlyBytes / (resident * Config::kFeatures * kStepBytes);
  common::with_dequantizer(gemm, [&]<class Weights>(Weights) {
    cuda::launch(skinny_gemm<Config, Weights>, {dim3(tiles), kThreads, 0, stream, /*pdl=*/true}, gemm,
                 early_steps);
  });
}

}  // namespace

void multiply_skinny(const Gemm& gemm, Stream stream) {
  if (gemm.x.rows <= 2) return launch<Skinny<2>>(gemm, stream);
  launch<Skinny<kSkinnyTokens>>(gemm, stream);
}

}  // namespace latens::portable
