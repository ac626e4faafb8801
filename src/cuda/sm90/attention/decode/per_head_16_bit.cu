#include "cuda/sm90/attention/decode/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> per_head_16_bit_kernels() {
  return {
      decode_kernel<DecodeConfig<Format::kBF16, PerHead<64>, 16, 3>>(),
      decode_kernel<DecodeConfig<Format::kBF16, PerHead<64>, 64, 2>>(),
      decode_kernel<DecodeConfig<Format::kBF16, PerHead<128>, 16, 3>>(),
      decode_kernel<DecodeConfig<Format::kBF16, PerHead<128>, 64, 2>>(),
      decode_kernel<DecodeConfig<Format::kBF16, PerHead<256>, 16, 1>>(),
      decode_kernel<DecodeConfig<Format::kBF16, PerHead<256>, 32, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP16, PerHead<64>, 16, 3>>(),
      decode_kernel<DecodeConfig<Format::kFP16, PerHead<64>, 64, 2>>(),
      decode_kernel<DecodeConfig<Format::kFP16, PerHead<128>, 16, 3>>(),
      decode_kernel<DecodeConfig<Format::kFP16, PerHead<128>, 64, 2>>(),
      decode_kernel<DecodeConfig<Format::kFP16, PerHead<256>, 16, 1>>(),
      decode_kernel<DecodeConfig<Format::kFP16, PerHead<256>, 32, 1>>(),
  };
}

}  // namespace latens::sm90
