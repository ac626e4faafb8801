// `linear` for one token. Two blocks fit an SM, so that the next product is ready when this one ends.
#include "cuda/runtime.h"
#include "cuda/sm90/linear.h"
#include "cuda/sm90/vector.cuh"

namespace latens::sm90 {
namespace {

constexpr int kHalfSharedBytes = 113 * 1024;
constexpr int kLeastStages = 3;

struct Knobs { int early, trigger, window, policy, touch; unsigned long long* trace; };

template <Encoding kEncoding, int kWarps>
__global__ void __launch_bounds__(32 * (kWarps + 1), 16 / kWarps) vector_product(const __grid_constant__ vector::Maps maps, const __grid_constant__ Product product, int stages, Knobs k) {
  stamp(k.trace, 0);
  const int warp = ptx::warp_index();
  if (k.touch) { uint32_t v = reinterpret_cast<const uint32_t*>(&product)[warp * 16 % (sizeof(Product) / 4)]; ptx::pin(v); if (v == 0xdeadbee1) __nanosleep(1); }
  const vector::Ring ring{&tile::shared_memory<vector::Control>(), stages};
  ring.initialize();
  if (warp >= kWarps) {
    if (!ptx::elect_one()) return;
    vector::Fetcher<kEncoding> fetcher(ring, k.window, k.policy);
    ptx::prefetch_tensor_map(&maps.codes);
    if (is_4_bit(kEncoding)) ptx::prefetch_tensor_map(&maps.scales);
    fetcher.prefetch(product, maps, k.early);
    stamp(k.trace, 1, 32 * kWarps);
    ptx::wait_for_prior_kernel();
    fetcher.fetch(product, maps, k.trigger);
    ptx::let_next_kernel_start();
  } else {
    vector::Multiplier<kEncoding, kWarps> multiplier(ring, warp);
    ptx::wait_for_prior_kernel();
    if (k.trigger < 0) ptx::let_next_kernel_start();
    stamp(k.trace, 2);
    multiplier.take(product.x);
    multiplier.multiply(product, [] { return 1.0F; }, k.trace);
  }
}

}  // namespace

bool multiply_vector(const Product& product, Stream stream) {
  if (!vector::suits(product) || !knob("VECTOR", 1)) return false;
  const int warps = knob("VW", 8);
  const int tiles = product.tiles(vector::kFeatures / 2);
  const int blocks = std::min(tiles, cuda::current_device_attribute(cudaDevAttrMultiProcessorCount));
  const int64_t fixed = sizeof(vector::Control) + vector::scratch_bytes(product, blocks, warps);
  constexpr int kStage = sizeof(vector::Stage);
  const int stages = knob("VSTAGES", static_cast<int>(std::max<int64_t>(kLeastStages, (kHalfSharedBytes - fixed) / kStage)));
  if (fixed + stages * kStage > tile::kSharedBytes) return false;
  const int bytes = static_cast<int>(fixed) + stages * kStage;
  const Knobs k{knob("EARLY", 4), knob("TRIGGER", -1), std::min(stages, knob("WINDOW", 99)), knob("POLICY", 1), knob("TOUCH", 0), next_trace()};
  vector::with_encoding(product.w.encoding, [&]<Encoding kEncoding>() {
    auto kernel = vector_product<kEncoding, 8>;
    if constexpr (kEncoding == Encoding::kNVFP4) if (warps == 16) kernel = vector_product<kEncoding, 16>;
    cuda::prepare(kernel, 32 * (warps + 1), bytes);
    cuda::check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared), "cudaFuncSetAttribute");
    cuda::launch(kernel, {dim3(blocks), 32 * (warps + 1), bytes, stream, /*overlap=*/true}, vector::Maps(product.w), product, stages, k);
  });
  return true;
}

}  // namespace latens::sm90
