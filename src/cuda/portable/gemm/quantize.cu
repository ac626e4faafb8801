// quantize and dequantize. A thread takes one block of values.
#include <mutex>

#include "cuda/device.h"
#include "cuda/portable/gemm/gemm.h"
#include "cuda/portable/sweep.cuh"
#include "formats/fp8_row.h"

namespace latens::portable {
namespace {

__device__ int largest_bits_found;

// A warp takes a row, here and in ScaleRow.
__device__ int largest_bits_in(const MatrixView& x, int64_t index) {
  return __reduce_max_sync(~0U, x.largest_bits(static_cast<int>(index / 32), index % 32 * kRun, 32));
}

struct Measure {
  MatrixView x;
  int* bits;

  __device__ void operator()(int64_t index) const {
    const int largest = largest_bits_in(x, index);
    if (index % 32 == 0) atomicMax(bits, largest);
  }
};

// Sets an FP8 row's scale. Each lane tries one candidate.
struct ScaleRow {
  MatrixView x;
  float* scales;
  Method method;

  __device__ void operator()(int64_t index) const {
    static_assert(fp8_row::kCandidates == 32);
    const int row = static_cast<int>(index / 32);
    const int lane = static_cast<int>(index % 32);
    float scale = scale_for(float_of(largest_bits_in(x, index)), E4M3::kMax);
    if (fp8_row::is_searched(scale, method)) {
      const uint32_t error = bits_of(fp8_row::squared_error(x, row, scale, lane));
      const bool is_least = error == __reduce_min_sync(~0U, error);
      scale *= fp8_row::stretch(__reduce_min_sync(~0U, is_least ? lane : 32));
    }
    if (lane == 0) scales[row] = scale;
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
  sweep(int64_t{x.rows} * 32, Measure{x, static_cast<int*>(found)}, stream);
  float largest = 0;
  cuda::copy_to_host(&largest, found, 1, sizeof(largest), sizeof(largest), stream);
  return largest;
}

void quantize(const MatrixView& from, const MatrixView& to, Method method, Stream stream) {
  if (to.encoding == Encoding::kFP8)
    sweep(int64_t{from.rows} * 32, ScaleRow{from, to.row_scales, method}, stream);
  const int blocks = ceil_div(from.columns, block_of(to.encoding));
  sweep(int64_t{from.rows} * blocks, Encode{from, to, method, blocks}, stream);
}

void dequantize(const MatrixView& from, const MatrixView& to, Stream stream) {
  const int runs = ceil_div(from.columns, +kRun);
  sweep(int64_t{from.rows} * runs, Decode{from, to, runs}, stream);
}

}  // namespace latens::portable
