// How weights reach a tiled GEMM without TMA. A quad of threads has a group, four neighbouring
// features, to itself. So weights pass through shared memory only to wait there.
#pragma once

#include "cuda/common/gemm/dequantize.cuh"
#include "cuda/common/gemm/epilogue.cuh"
#include "cuda/common/layout.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/runtime.h"

namespace latens::common {

// A thread's part in fetching its group's weights, step after step. Ring::Stage has `chunks` and `scales`.
template <class Ring>
class GroupFetch {
  static constexpr Encoding kEncoding = Ring::kEncoding;
  static constexpr int kValues = step_values(kEncoding);
  static constexpr int kScales = step_scales(kEncoding);

 public:
  __device__ GroupFetch(const TiledGemm& job, int group, int step) : job_(job), left_(job.gemm.w.columns) {
    const Gemm& gemm = job.gemm;
#pragma unroll
    for (int i = 0; i < 4; ++i) codes_[i] = gemm.w.codes_of(gemm.feature(group, 2, i)) + quad() * kChunkBytes;
    scales_ = gemm.w.scales_of(gemm.feature(group, 2, quad()));
    move(step);
  }

  // What lies past a row's end becomes zeros.
  __device__ void next(typename Ring::Stage& stage) {
    if (left_ >= kValues) {
      copy(stage, kChunkBytes, kScales);
    } else {
      const int bytes = left_ * bits_per_code(kEncoding) / 8 - quad() * kChunkBytes;
      copy(stage, max(min(bytes, kChunkBytes), 0), left_ / block_of(kEncoding));
    }
    move(1);
    if (kEncoding == Encoding::kMXFP4 && left_ <= 0) move(-job_.steps);  // for a second pass
  }

 private:
  __device__ static int quad() { return static_cast<int>(threadIdx.x % 4); }

  __device__ void move(int steps) {
#pragma unroll
    for (const std::byte*& codes : codes_) codes += int64_t{steps} * kStepBytes;
    scales_ += steps * kScales;
    left_ -= steps * kValues;
  }

  __device__ void copy(typename Ring::Stage& stage, int bytes, [[maybe_unused]] int scales) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::copy_async_ahead<kChunkBytes>(ptx::shared_address(&stage.chunks[i][threadIdx.x]), codes_[i],
                                         bytes);
    if constexpr (kScales > 0)
      ptx::copy_async_ahead<kScales>(ptx::shared_address(stage.scales[threadIdx.x]), scales_, scales);
  }

  const TiledGemm& job_;
  const std::byte* codes_[4];
  const uint8_t* scales_;
  int left_;  // values in a row
};

}  // namespace latens::common
