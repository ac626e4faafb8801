#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> per_head_quantized_kernels() {
  return {
      decode_kernel<DecodeConfig<Format::kFP8, PerHead<64>, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kFP8, PerHead<64>, 32, 3>>(),
      decode_kernel<DecodeConfig<Format::kFP8, PerHead<128>, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kFP8, PerHead<128>, 32, 3>>(),
      decode_kernel<DecodeConfig<Format::kFP8, PerHead<256>, 8, 3>>(),
      decode_kernel<DecodeConfig<Format::kFP8, PerHead<256>, 32, 2>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, PerHead<64>, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, PerHead<64>, 32, 3>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, PerHead<128>, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, PerHead<128>, 32, 3>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, PerHead<256>, 8, 4>>(),
      decode_kernel<DecodeConfig<Format::kNVFP4, PerHead<256>, 32, 2>>(),
  };
}

}  // namespace latens::sm90
