#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> decode_other_head_kernels() {
  using enum Format;
  return {
      decode_kernel<DecodeConfig<kBF16, PerHead<192>, 16, 2>>(),
      decode_kernel<DecodeConfig<kFP8, PerHead<192>, 16, 3>>(),
      decode_kernel<DecodeConfig<kNVFP4, PerHead<192>, 16, 3>>(),
      decode_kernel<DecodeConfig<kFP8, PerHead<512>, 8, 1>>(),
      decode_kernel<DecodeConfig<kFP8, PerHead<512>, 32, 1>>(),
      decode_kernel<DecodeConfig<kNVFP4, PerHead<512>, 8, 2>>(),
      decode_kernel<DecodeConfig<kNVFP4, PerHead<512>, 32, 1>>(),
      decode_kernel<DecodeConfig<kNVFP4, common::Interleaved<128>, 32, 3>>(),
  };
}

}  // namespace latens::sm90
