#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> per_head_quantized_kernels() {
  return {
      decode_kernel<DecodeConfig<Format::kFP8, 64, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kFP8, 64, 32, 3>>(),
      decode_kernel<DecodeConfig<Format::kFP8, 128, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kFP8, 128, 32, 3>>(),
      decode_kernel<DecodeConfig<Format::kFP8, 256, 8, 3>>(),
      decode_kernel<DecodeConfig<Format::kFP8, 256, 32, 2>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, 64, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, 64, 32, 3>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, 128, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, 128, 32, 3>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, 256, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, 256, 32, 2>>(),
  };
}

}  // namespace latens::sm90
