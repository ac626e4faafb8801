#include "cuda/sm90/tall_kernel.cuh"

namespace latens::sm90 {

// At 256 channels the registers do not hold both an output and its next term.
std::vector<AttentionKernel> tall_8_bit_kernels() {
  return {tall_kernel<Format::kFP8, 64, true>(), tall_kernel<Format::kFP8, 128, true>()};
}

}  // namespace latens::sm90
