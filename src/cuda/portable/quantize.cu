// quantize and dequantize. A thread takes one block of values.
#include <mutex>

#include "cuda/device.h"
#include "cuda/portable/sweep.cuh"
#include "cuda/portable/weights.h"

namespace latens::portable {
namespace {

__device__ int largest_bits_found;

// A warp takes a row. It sets that row's FP8 scale if there are `row_scales`, and else counts towards `bits`.
struct Measure {
  MatrixView x;
  float* row_scales;
  int* bits;

  __device__ void operator()(int64_t index) const {
    const int row = static_cast<int>(index / 32);
    const int lane = static_cast<int>(index % 32);
    const int largest = __reduce_max_sync(~0U, x.largest_bits(row, lane * kRun, 32));
    if (lane != 0) return;
    if (row_scales != nullptr) {
      row_scales[row] = scale_for(float_of(largest), E4M3::kMax);
    } else {
      atomicMax(bits, largest);
    }
  }
};

struct Encode {
  MatrixView from;
  MatrixView to;
  Method method;
  int blocks;  // in a row

  __device__ void operator()(int64_t index) const {
    encode_block(from, to, static_cast<int>(index / blocks),
                 static_cast<int>(index % blocks) * block_of(to.encoding), method);
  }
};

struct Decode {
  MatrixView from;
  MatrixView to;
  int runs;  // in a row

  __device__ void operator()(int64_t index) const {
    decode_run(from, to, static_cast<int>(index / runs), static_cast<int>(index % runs) * kRun);
  }
};

}  // namespace

float largest_magnitude(const MatrixView& x, Stream stream) {
  static std::mutex mutex;  // a device has one word for the result, and a call needs it until it returns
  const std::scoped_lock lock(mutex);
  void* found = nullptr;
  cuda::check(cudaGetSymbolAddress(&found, largest_bits_found), "cudaGetSymbolAddress");
  cuda::check(cudaMemsetAsync(found, 0, sizeof(int), static_cast<cudaStream_t>(stream)), "cudaMemsetAsync");
  sweep(int64_t{x.rows} * 32, Measure{x, nullptr, static_cast<int*>(found)}, stream);
  float largest = 0;
  cuda::copy_to_host(&largest, found, 1, sizeof(largest), sizeof(largest), stream);
  return largest;
}

void quantize(const MatrixView& from, const MatrixView& to, Method method, Stream stream) {
  if (to.encoding == Encoding::kFP8)
    sweep(int64_t{from.rows} * 32, Measure{from, to.row_scales, nullptr}, stream);
  const int blocks = ceil_div(from.columns, block_of(to.encoding));
  sweep(int64_t{from.rows} * blocks, Encode{from, to, method, blocks}, stream);
}

void dequantize(const MatrixView& from, const MatrixView& to, Stream stream) {
  const int runs = ceil_div(from.columns, +kRun);
  sweep(int64_t{from.rows} * runs, Decode{from, to, runs}, stream);
}

}  // namespace latens::portable
