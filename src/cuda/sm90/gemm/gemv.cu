// `linear` for one token.
#include "cuda/runtime.h"
#include "cuda/sm90/gemm/gemm.h"
#include "cuda/sm90/gemm/gemv.cuh"

namespace latens::sm90 {
namespace {

constexpr int kMostStages = 6;
constexpr int kEarlyStages = 2;  // with more, x would queue behind them

template <Encoding kEncoding>
__global__ void __launch_bounds__(vector::kBlockThreads, 1)
    vector_product(const __grid_constant__ vector::Maps maps, const __grid_constant__ Product product,
                   int stages) {
  const int warp = ptx::warp_index();
  const int x_bytes = 2 * product.x.columns;
  const vector::Ring ring{&tile::shared_memory<vector::Control>(), stages, x_bytes};
  ring.initialize();
  if (warp >= vector::kWarps) {
    if (!ptx::elect_one()) return;
    vector::Fetcher<kEncoding> fetcher(ring);
    ptx::prefetch_tensor_map(&maps.codes);
    if (is_4_bit(kEncoding)) ptx::prefetch_tensor_map(&maps.scales);
    if (blockIdx.x == 0) ptx::prefetch_bytes(product.x.codes, x_bytes);
    fetcher.prefetch(product, maps, kEarlyStages);
    ptx::wait_for_prior_kernel();
    // Behind the weights, x would wait for all of them.
    ring.control->token.arrive_expecting(x_bytes);
    ptx::copy_bytes(ptx::shared_address(ring.scratch()), product.x.codes, x_bytes, ring.control->token,
                    ptx::Eviction::kNormal);
    fetcher.fetch(product, maps);
  } else {
    vector::Multiplier<kEncoding> multiplier(ring, warp);
    ptx::wait_for_prior_kernel();
    ptx::let_next_kernel_start();
    const auto take = [&] {
      ring.control->token.wait(0);
      multiplier.take_in_place(product.x);
    };
    multiplier.multiply(product, take, [] { return 1.0F; });
  }
}

int blocks_for(const Product& product) {
  return std::min(product.tiles(vector::kFeatures / 2),
                  cuda::current_device_attribute(cudaDevAttrMultiProcessorCount));
}

// All but the stages.
int64_t fixed_bytes(const Product& product) {
  return int64_t{sizeof(vector::Control)} + 2 * product.x.columns +
         vector::partial_bytes(product, blocks_for(product));
}

}  // namespace

bool suits_vector(const Product& product) {
  return vector::suits(product) &&
         fixed_bytes(product) + vector::kLeastStages * sizeof(vector::Stage) <= tile::kSharedBytes;
}

void multiply_vector(const Product& product, Stream stream) {
  const auto fixed = static_cast<int>(fixed_bytes(product));
  constexpr int kStage = sizeof(vector::Stage);
  const int stages =
      std::min(kMostStages, (tile::kSharedBytes - fixed) / kStage / vector::kTeams * vector::kTeams);
  const int bytes = fixed + stages * kStage;
  vector::with_encoding(product.w.encoding, [&]<Encoding kEncoding>() {
    cuda::prepare(vector_product<kEncoding>, vector::kBlockThreads, tile::kSharedBytes);
    cuda::launch(vector_product<kEncoding>,
                 {dim3(blocks_for(product)), vector::kBlockThreads, bytes, stream, /*overlap=*/true},
                 vector::Maps(product.w), product, stages);
  });
}

}  // namespace latens::sm90
