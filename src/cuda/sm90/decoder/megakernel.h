// All of a decoder's layers for one token, in one launch. This header needs no CUDA.
#pragma once

#include <span>

#include "problems/decoder/layer.h"
#include "problems/gemm/gemm.h"

namespace latens::sm90 {

inline constexpr int kMostHeadSplits = 4;
inline constexpr int kMapBytes = 1024;

// Every activation lies in the mail, apart from the first layer's input and the last one's result.
struct alignas(16) Layer {
  // QKV, output, gate and up, down. The first and the third take the residual stream as x. The second takes
  // each split's attention, as [kMostHeadSplits][query heads * head dim].
  Product products[4];
  float* weights;         // [kMostHeadSplits][query heads]: log2 of each split's total
  const float* gains[2];  // of the norms before the first product and the third
  rowwise::Rotate rotate;
  int window;
};

// These point to the device.
struct Layers {
  Layer* layers = nullptr;
  std::byte* maps = nullptr;  // kMapBytes for each layer
  std::byte* mail = nullptr;
  std::size_t mail_bytes = 0;

  // `prepare` sets these.
  int count = 0;
  Encoding encoding{};
  int stages = 0;
  int scratch_bytes = 0;
};

// Copies the layers to the device, unless the kernel cannot take them. `count` then stays 0.
void prepare(Layers& job, std::span<const Layer> layers, Stream stream);
void run(const Layers& job, Stream stream);

}  // namespace latens::sm90
