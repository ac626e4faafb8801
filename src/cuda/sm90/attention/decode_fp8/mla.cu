#include "cuda/sm90/attention/decode_fp8/kernel.cuh"

namespace latens::sm90 {
namespace {

template <Format kFormat, int kRows, int kTerms, int kSquads, int kSquad>
AttentionKernel kernel() {
  return fp8_decode_kernel<
      Fp8DecodeConfig<kFormat, common::DeepSeekMla, kRows, kTerms, 1, kSquads, kSquad, 1>>();
}

}  // namespace

std::vector<AttentionKernel> fp8_decode_mla_kernels() {
  using enum Format;
  return {
      kernel<kFP8, 16, 2, 1, 2>(),   kernel<kFP8, 32, 2, 1, 2>(),   kernel<kFP8, 64, 1, 1, 2>(),
      kernel<kNVFP4, 16, 1, 3, 1>(), kernel<kNVFP4, 32, 1, 2, 1>(), kernel<kNVFP4, 64, 1, 1, 2>(),
  };
}

}  // namespace latens::sm90
