// The tiled product on mma.sync.
#include "cuda/portable/weights.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/tiled_product.cuh"

namespace latens::portable {
namespace {

template <int kTokens_>
struct WarpCore {
  static constexpr int kTokens = kTokens_;
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerSm = 2;
  static constexpr int kSharedBytes = 80 * 1024;  // two blocks on an A100, and one on any GPU

  // The tokens come with the weights' copies, and need no signal of their own.
  struct Signal {};
  __device__ static void initialize(Signal* /*signals*/) {}

  template <class Tokens>
  __device__ static void fetch(Tokens& to, const uint32_t* from, Signal& /*signal*/) {
#pragma unroll
    for (int first = 0; first < static_cast<int>(sizeof(to)); first += 16 * kThreads) {
      const uint32_t byte = first + 16 * threadIdx.x;
      if (byte < sizeof(to))
        ptx::copy_async_or_zero<16>(ptx::shared_address(&to) + byte, from + byte / 4, true);
    }
  }

  // It also says that every warp is done with the previous stage.
  __device__ static void await(Signal& /*signal*/, uint32_t /*lap*/) { __syncthreads(); }
  __device__ static void release_previous() {}

  template <DType kType, class Tokens>
  __device__ static void multiply(float (&sums)[2][kTokens / 2], const uint32_t (&pairs)[2][4],
                                  const Tokens& tokens, int slice) {
    const uint32_t lane = threadIdx.x % 32;
#pragma unroll
    for (int first = 0; first < kTokens; first += 16) {
      uint32_t columns[4];
      ptx::load_matrices(
          columns,
          ptx::shared_address(tokens.pairs[2 * slice + lane / 8 % 2][first + lane / 16 * 8 + lane % 8]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma_16x8x16<kType>(reinterpret_cast<float (&)[4]>(sums[i % 2][first / 2 + i / 2 * 4]),
                                pairs[i % 2], columns[i / 2 * 2], columns[i / 2 * 2 + 1]);
      }
    }
  }

  __device__ static void drain(float (& /*sums*/)[2][kTokens / 2]) {}
};

}  // namespace

TiledKernel tiled_kernel(const Product& product) {
  return product.x.rows <= 16 ? tile::tiled_kernel<WarpCore<16>>(product)
                              : tile::tiled_kernel<WarpCore<64>>(product);
}

}  // namespace latens::portable
