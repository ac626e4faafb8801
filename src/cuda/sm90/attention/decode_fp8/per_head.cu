#include "cuda/sm90/attention/decode_fp8/kernel.cuh"

namespace latens::sm90 {
namespace {

template <Format kFormat, int kDim, int kRows, int kCrews, int kTiles>
AttentionKernel kernel() {
  constexpr int kTerms = kRows < 64 ? 2 : 1;
  return fp8_decode_kernel<Fp8DecodeConfig<kFormat, PerHead<kDim>, kRows, kTerms, kCrews, 1, 1, kTiles>>();
}

}  // namespace

std::vector<AttentionKernel> fp8_decode_per_head_kernels() {
  using enum Format;
  // At 64 rows of 128 NVFP4 channels, the prefill kernel is the faster.
  return {
      kernel<kFP8, 64, 8, 4, 2>(),     kernel<kFP8, 64, 32, 3, 1>(),   kernel<kFP8, 64, 64, 3, 1>(),
      kernel<kFP8, 128, 8, 4, 1>(),    kernel<kFP8, 128, 32, 3, 1>(),  kernel<kFP8, 128, 64, 3, 1>(),
      kernel<kFP8, 256, 8, 2, 1>(),    kernel<kFP8, 256, 32, 2, 1>(),  kernel<kNVFP4, 64, 8, 4, 2>(),
      kernel<kNVFP4, 64, 32, 3, 1>(),  kernel<kNVFP4, 64, 64, 3, 1>(), kernel<kNVFP4, 128, 8, 3, 2>(),
      kernel<kNVFP4, 128, 32, 3, 1>(), kernel<kNVFP4, 256, 8, 3, 1>(), kernel<kNVFP4, 256, 32, 2, 1>(),
  };
}

}  // namespace latens::sm90
