#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> decode_mla_kernels() {
  return {
      decode_kernel<DecodeConfig<Format::kBF16, common::DeepSeekMla, 16, 1>>(),
      decode_kernel<DecodeConfig<Format::kBF16, common::DeepSeekMla, 32, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP16, common::DeepSeekMla, 16, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP16, common::DeepSeekMla, 32, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP8, common::DeepSeekMla, 16, 2>>(),
      decode_kernel<DecodeConfig<Format::kFP8, common::DeepSeekMla, 32, 1>>(),
      // It takes 32 rows in two tiles, as one would not fit the registers.
      decode_kernel<DecodeConfig<Format::kFP8Block, common::DeepSeekMla, 16, 2>>(32),
      decode_kernel<DecodeConfig<Format::kNVFP4, common::DeepSeekMla, 8, 3>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, common::DeepSeekMla, 16, 3>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, common::DeepSeekMla, 32, 2>>(),
  };
}

}  // namespace latens::sm90
