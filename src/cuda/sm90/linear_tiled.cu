// The tiled product on wgmma. Each of two warpgroups expands one slice while the one before it multiplies.
#include "cuda/ptx/async.cuh"
#include "cuda/sm90/linear.h"
#include "cuda/tile/tiled_product.cuh"

namespace latens::sm90 {
namespace {

template <int kTokens_>
struct WarpgroupCore {
  static constexpr int kTokens = kTokens_;
  static constexpr int kThreads = 2 * ptx::kWarpgroup;
  static constexpr int kBlocksPerSm = kTokens < 128 ? 2 : 1;
  static constexpr int kSharedBytes = 224 * 1024 / kBlocksPerSm;

  using Signal = ptx::Barrier;

  template <int kStages>
  __device__ static void initialize(Signal (&signals)[kStages]) {
    if (threadIdx.x < kStages) {
      signals[threadIdx.x].init(1);
      ptx::fence_for_async();
    }
    __syncthreads();
  }

  template <class Tokens>
  __device__ static void fetch(Tokens& to, const uint32_t* from, Signal& signal) {
    if (threadIdx.x == 0) {
      signal.arrive_expecting(sizeof(to));
      ptx::copy_bytes(ptx::shared_address(&to), from, sizeof(to), signal, ptx::Eviction::kNormal);
    }
    __syncwarp();
  }

  __device__ static void await(Signal& signal, uint32_t lap) {
    signal.wait(lap);
    __syncwarp();  // a quad reads each other's scales
  }

  // Each warp has by now waited for all its wgmmas of that stage.
  __device__ static void release_previous() { __syncthreads(); }

  template <DType kType, class Tokens>
  __device__ static void multiply(float (&sums)[2][kTokens / 2], uint32_t (&pairs)[2][4],
                                  const Tokens& tokens, int slice) {
    ptx::pin(pairs);
    ptx::wgmma_fence();
    ptx::wgmma<kType>(sums[0], pairs[0], tokens.columns(slice));
    ptx::wgmma<kType>(sums[1], pairs[1], tokens.columns(slice));
    ptx::wgmma_commit();
    ptx::wgmma_wait<1>();
  }

  __device__ static void drain(float (&sums)[2][kTokens / 2]) {
    ptx::wgmma_wait<0>();
    ptx::pin(sums);
  }
};

}  // namespace

TiledKernel tiled_kernel(const Product& product) {
  if (product.x.rows <= 16) return tile::tiled_kernel<WarpgroupCore<16>>(product);
  if (product.x.rows <= 64) return tile::tiled_kernel<WarpgroupCore<64>>(product);
  return tile::tiled_kernel<WarpgroupCore<kMaxTileTokens>>(product);
}

}  // namespace latens::sm90
