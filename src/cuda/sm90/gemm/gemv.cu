// GEMV: `linear` for one token.
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"
#include "cuda/sm90/gemm/gemm.h"
#include "cuda/sm90/gemm/gemv.cuh"

namespace latens::sm90 {
namespace {

constexpr int kMostStages = 6;
constexpr int kEarlyStages = 2;  // with more, x would queue behind them

template <Encoding kEncoding>
__global__ void __launch_bounds__(gemv::kBlockThreads, 1)
    gemv_kernel(const __grid_constant__ gemv::TensorMaps maps, const __grid_constant__ Gemm gemm,
                int stages) {
  const int warp = ptx::warp_index();
  const int x_bytes = 2 * gemm.x.columns;
  const gemv::Ring ring{&common::shared_memory<gemv::Control>(), stages, gemv::x_room(gemm)};
  ring.initialize();
  if (warp >= gemv::kWarps) {
    if (!ptx::elect_one()) return;
    gemv::Producer<kEncoding> producer(ring);
    ptx::prefetch_tensor_map(&maps.codes);
    if (is_4_bit(kEncoding)) ptx::prefetch_tensor_map(&maps.scales);
    if (blockIdx.x == 0) ptx::tma_prefetch_1d(gemm.x.codes, x_bytes);
    producer.prefetch(gemm, maps, kEarlyStages);
    ptx::wait_for_prior_kernel();
    // Behind the weights, x would wait for all of them.
    ring.control->token.arrive_expecting(x_bytes);
    ptx::tma_load_1d(ptx::shared_address(ring.scratch()), gemm.x.codes, x_bytes, ring.control->token,
                     ptx::Eviction::kNormal);
    producer.fetch(gemm, maps);
  } else {
    gemv::Consumer<kEncoding> consumer(ring, warp);
    ptx::wait_for_prior_kernel();
    ptx::let_next_kernel_start();
    const auto take = [&] {
      ring.control->token.wait(0);
      consumer.take_in_place(gemm.x);
    };
    consumer.multiply(gemm, take, [] { return 1.0F; });
  }
}

int blocks_for(const Gemm& gemm, int sms) { return std::min(gemm.tiles(gemv::kFeatures / 2), sms); }

// All but the stages.
int64_t fixed_bytes(const Gemm& gemm, int sms) {
  return int64_t{sizeof(gemv::Control)} + gemv::x_room(gemm) +
         gemv::partial_bytes(gemm, blocks_for(gemm, sms));
}

}  // namespace

bool suits_gemv(const Gemm& gemm, int sms) {
  return gemv::suits(gemm) &&
         fixed_bytes(gemm, sms) + gemv::kLeastStages * sizeof(gemv::Stage) <= common::kSharedBytes;
}

void multiply_gemv(const Gemm& gemm, Stream stream) {
  const int sms = cuda::sm_count();
  const auto fixed = static_cast<int>(fixed_bytes(gemm, sms));
  constexpr int kStage = sizeof(gemv::Stage);
  const int stages =
      std::min(kMostStages, (common::kSharedBytes - fixed) / kStage / gemv::kPartitions * gemv::kPartitions);
  const int bytes = fixed + stages * kStage;
  gemv::with_encoding(gemm.w.encoding, [&]<Encoding kEncoding>() {
    cuda::prepare(gemv_kernel<kEncoding>, gemv::kBlockThreads, common::kSharedBytes);
    cuda::launch(gemv_kernel<kEncoding>,
                 {dim3(blocks_for(gemm, sms)), gemv::kBlockThreads, bytes, stream, /*pdl=*/true},
                 gemv::TensorMaps(gemm.w), gemm, stages);
  });
}

}  // namespace latens::sm90
