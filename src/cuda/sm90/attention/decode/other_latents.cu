#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> decode_other_latent_kernels() {
  using enum Format;
  return {
      decode_kernel<DecodeConfig<kBF16, Mla<512, 0>, 32, 1>>(),
      decode_kernel<DecodeConfig<kFP8, Mla<512, 0>, 16, 2>>(),
      decode_kernel<DecodeConfig<kNVFP4, Mla<512, 0>, 16, 3>>(),
      decode_kernel<DecodeConfig<kNVFP4, Mla<512, 0>, 32, 2>>(),
      decode_kernel<DecodeConfig<kNVFP4, Entry<>, 16, 3>>(),
      decode_kernel<DecodeConfig<kNVFP4, Entry<>, 32, 2>>(),
      decode_kernel<DecodeConfig<kBF16, Mla<256, 64>, 32, 1>>(),
      decode_kernel<DecodeConfig<kFP8, Mla<256, 64>, 32, 2>>(),
      decode_kernel<DecodeConfig<kNVFP4, Mla<256, 64>, 32, 3>>(),
  };
}

}  // namespace latens::sm90
