#include "cuda/sm90/attention/decode_fp8/kernel.cuh"

namespace latens::sm90 {
namespace {

template <Format kFormat, class Shape, int kRows, int kCrews, int kTiles>
AttentionKernel kernel() {
  constexpr int kTerms = kRows < 64 ? 2 : 1;
  return fp8_decode_kernel<Fp8DecodeConfig<kFormat, Shape, kRows, kTerms, kCrews, 1, 1, kTiles>>();
}

}  // namespace

std::vector<AttentionKernel> fp8_decode_per_head_kernels() {
  using enum Format;
  // At 64 rows of 128 NVFP4 channels, the prefill kernel is the faster.
  return {
      kernel<kNVFP4, Joined<64>, 8, 4, 2>(),    kernel<kNVFP4, Joined<128>, 8, 3, 2>(),
      kernel<kNVFP4, Joined<128>, 32, 3, 1>(),  kernel<kNVFP4, Joined<256>, 8, 3, 1>(),
      kernel<kFP8, PerHead<64>, 8, 4, 2>(),     kernel<kFP8, PerHead<64>, 32, 3, 1>(),
      kernel<kFP8, PerHead<64>, 64, 3, 1>(),    kernel<kFP8, PerHead<128>, 8, 4, 1>(),
      kernel<kFP8, PerHead<128>, 32, 3, 1>(),   kernel<kFP8, PerHead<128>, 64, 3, 1>(),
      kernel<kFP8, PerHead<256>, 8, 2, 1>(),    kernel<kFP8, PerHead<256>, 32, 2, 1>(),
      kernel<kNVFP4, PerHead<64>, 8, 4, 2>(),   kernel<kNVFP4, PerHead<64>, 32, 3, 1>(),
      kernel<kNVFP4, PerHead<64>, 64, 3, 1>(),  kernel<kNVFP4, PerHead<128>, 8, 3, 2>(),
      kernel<kNVFP4, PerHead<128>, 32, 3, 1>(), kernel<kNVFP4, PerHead<256>, 8, 3, 1>(),
      kernel<kNVFP4, PerHead<256>, 32, 2, 1>(),
  };
}

}  // namespace latens::sm90
