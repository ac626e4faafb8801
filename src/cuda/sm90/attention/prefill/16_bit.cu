#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> prefill_16_bit_kernels() {
  return {
      prefill_kernel<Format::kBF16, 64>(),  prefill_kernel<Format::kBF16, 128>(),
      prefill_kernel<Format::kBF16, 192>(), prefill_kernel<Format::kBF16, 256>(),
      prefill_kernel<Format::kFP16, 64>(),  prefill_kernel<Format::kFP16, 128>(),
      prefill_kernel<Format::kFP16, 192>(), prefill_kernel<Format::kFP16, 256>(),
  };
}

}  // namespace latens::sm90
