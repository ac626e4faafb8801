#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> decode_mla_kernels() {
  return {
      decode_kernel<DecodeConfig<Format::kBF16, kLatent, 16, 1>>(),
      decode_kernel<DecodeConfig<Format::kBF16, kLatent, 32, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP16, kLatent, 16, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP16, kLatent, 32, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP8, kLatent, 16, 2>>(),
      decode_kernel<DecodeConfig<Format::kFP8, kLatent, 32, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP8Block, kLatent, 16, 2>>(
          32),  // 32 rows would not fit the registers
      decode_kernel<DecodeConfig<Format::kNVFP4, kLatent, 8, 3>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, kLatent, 16, 3>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, kLatent, 32, 2>>(),
  };
}

}  // namespace latens::sm90
