// All of a decoder's layers for one token, in one launch. This header needs no CUDA.
#pragma once

#include <span>

#include "rowwise/layer.h"
#include "schedule/product.h"

namespace latens::sm90 {

inline constexpr int kMostHeadSplits = 4;
inline constexpr int kMapBytes = 1024;

struct alignas(16) Layer {
  Product products[4];    // QKV, output, gate and up, down. Only the last reads its x
  const float* gains[2];  // of the norms before the first and the third
  rowwise::Rotate rotate;
  int window;
};

struct Layers {
  Layer* layers = nullptr;    // on the device
  std::byte* maps = nullptr;  // kMapBytes for each layer
  rowwise::Cursor* cursor = nullptr;
  const float* stream = nullptr;  // the residual one
  float* parts = nullptr;         // [kMostHeadSplits][query heads * head dim]: attention's sums
  float* totals = nullptr;        // [kMostHeadSplits][query heads][2]: their references and total weights

  // `prepare` sets these.
  int count = 0;
  Encoding encoding{};
  int stages = 0;
};

// Copies the layers to the device, unless the kernel cannot take them. `count` then stays 0.
void prepare(Layers& job, std::span<const Layer> layers, Stream stream);
void run(const Layers& job, Stream stream);

}  // namespace latens::sm90
