#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> prefill_16_bit_kernels() {
  return {
      prefill_kernel<Format::kBF16, PerHead<64>>(),       prefill_kernel<Format::kBF16, PerHead<128>>(),
      prefill_kernel<Format::kBF16, PerHead<192, 128>>(), prefill_kernel<Format::kBF16, PerHead<256>>(),
      prefill_kernel<Format::kBF16, PerHead<192>>(),      prefill_kernel<Format::kFP16, PerHead<64>>(),
      prefill_kernel<Format::kFP16, PerHead<128>>(),      prefill_kernel<Format::kFP16, PerHead<192, 128>>(),
      prefill_kernel<Format::kFP16, PerHead<256>>(),
  };
}

}  // namespace latens::sm90
