#include "cuda/sm90/attention/decode_fp8/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> fp8_decode_other_kernels() {
  using enum Format;
  return {
      fp8_decode_kernel<Fp8DecodeConfig<kNVFP4, Mla<512, 0>, 16, 1, 1, 3, 1, 1>>(),
      fp8_decode_kernel<Fp8DecodeConfig<kNVFP4, Mla<512, 0>, 64, 1, 1, 1, 2, 1>>(),
      fp8_decode_kernel<Fp8DecodeConfig<kNVFP4, Entry<>, 16, 1, 1, 3, 1, 1>>(),
      fp8_decode_kernel<Fp8DecodeConfig<kNVFP4, Entry<>, 64, 1, 1, 1, 2, 1>>(),
      fp8_decode_kernel<Fp8DecodeConfig<kNVFP4, Mla<256, 64>, 32, 1, 1, 3, 1, 1>>(),
      fp8_decode_kernel<Fp8DecodeConfig<kNVFP4, PerHead<512>, 8, 2, 1, 2, 1, 1>>(),
  };
}

}  // namespace latens::sm90
