#include "cuda/sm90/attention/prefill/kernel.cuh"

namespace latens::sm90 {

std::vector<AttentionKernel> tall_8_bit_kernels() {
  return {tall_kernel<Format::kFP8, 64, true>(), tall_kernel<Format::kFP8, 128, true>(),
          tall_kernel<Format::kFP8, 192, true>(), tall_kernel<Format::kFP8, 256, true>()};
}

}  // namespace latens::sm90
