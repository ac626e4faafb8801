// The megakernel: all of a decoder's layers for one token, in one launch. This header needs no CUDA.
#pragma once

#include <span>

#include "problems/decoder/layer.h"
#include "problems/gemm/gemm.h"

namespace latens::sm90 {

inline constexpr int kMostHeadSplits = 4;
inline constexpr int kMapBytes = 1024;

// Every activation lies among the handoffs, apart from the first layer's input and the last one's result.
struct alignas(16) Layer {
  // QKV, output, gate and up, down. The first and the third take the residual stream as x. The second takes
  // each split's attention, as [kMostHeadSplits][query heads * head dim].
  Gemm gemms[4];
  float* lses;            // [kMostHeadSplits][query heads]: each split's, in base 2
  const float* gains[2];  // of the norms before the first GEMM and the third
  rowwise::Rotate rotate;
  int window;
};

// These point to the device.
struct MegakernelJob {
  Layer* layers = nullptr;
  std::byte* maps = nullptr;  // kMapBytes for each layer, and once more so that `prepare` can align them
  std::byte* handoffs = nullptr;
  std::size_t handoff_bytes = 0;

  // `prepare` sets these.
  int count = 0;
  Encoding encoding{};
  int stages = 0;
  int scratch_bytes = 0;
};

// Copies the layers to the device, unless the kernel cannot take them. `count` then stays 0.
void prepare(MegakernelJob& job, std::span<const Layer> layers, Stream stream);
void run(const MegakernelJob& job, Stream stream);

}  // namespace latens::sm90
