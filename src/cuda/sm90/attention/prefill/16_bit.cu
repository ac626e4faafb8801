#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> tall_16_bit_kernels() {
  return {
      tall_kernel<Format::kBF16, 64>(),  tall_kernel<Format::kBF16, 128>(), tall_kernel<Format::kBF16, 192>(),
      tall_kernel<Format::kBF16, 256>(), tall_kernel<Format::kFP16, 64>(),  tall_kernel<Format::kFP16, 128>(),
      tall_kernel<Format::kFP16, 192>(), tall_kernel<Format::kFP16, 256>(),
  };
}

}  // namespace latens::sm90
