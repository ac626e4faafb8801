// Hopper's kernels for `linear`. This header needs no CUDA.
#pragma once

#include "schedule/tiled_product.h"

namespace latens::sm90 {

// Returns false unless there is one plain token, and bulk copies can read w.
bool multiply_vector(const Product& product, Stream stream);

// Fills in what a backend chooses of `job`, or returns null if bulk copies cannot read w.
TiledKernel plan_tiles(TiledProduct& job);

// Whether both operands are FP8, laid out for bulk copies, and large enough.
bool suits_fp8_cores(const Product& product);
void multiply_fp8(const Product& product, Stream stream);

}  // namespace latens::sm90
