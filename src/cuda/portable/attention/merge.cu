// The public merge. Parts travel as kernel arguments, which a graph can capture.
#include <memory>

#include "cuda/portable/portable.h"
#include "cuda/portable/sweep.cuh"

namespace latens::portable {
namespace {

constexpr int kMaxParts = 60;  // that fit in 4 KB of arguments
constexpr int kLanes = 8;      // that share a row

struct MergeRows {
  Result parts[kMaxParts];
  int count;
  Result merged;
  int heads;
  int dim;

  __device__ void operator()(int64_t job) const {
    const int64_t token = job / kLanes / heads;
    const int head = static_cast<int>(job / kLanes - token * heads);
    const int lane = static_cast<int>(job % kLanes);
    const RowMerge row(count, [&](int i) { return part_row(parts[i], token, head); });
    for (int first = lane * kRun; first < dim; first += kLanes * kRun) {
      store_run(row.run(first, dim), merged.out.at(token, head), merged.out.dtype, first, dim);
    }
    // The result may be written over a part, whose lse the row's other lanes must first have read.
    __syncwarp(((1U << kLanes) - 1) << (threadIdx.x % 32 - lane));
    if (lane == 0 && merged.lse.data != nullptr)
      *reinterpret_cast<float*>(merged.lse.at(token, head)) = row.lse();
  }
};

}  // namespace

void merge(const Merge& merge, Stream stream) {
  const int64_t rows = merge.tokens * merge.heads;
  if (rows == 0) return;

  // More parts than one launch holds are merged in turn into a float32 result from the stream's own pool.
  const auto release = [stream](void* memory) { cudaFreeAsync(memory, static_cast<cudaStream_t>(stream)); };
  std::unique_ptr<void, decltype(release)> scratch(nullptr, release);
  Result so_far;
  if (merge.parts.size() > kMaxParts) {
    constexpr int64_t kFloat = sizeof(float);
    const int64_t row_bytes = kFloat * merge.dim;
    void* memory = nullptr;
    cuda::check(cudaMallocAsync(&memory, rows * (row_bytes + kFloat), static_cast<cudaStream_t>(stream)),
                "cudaMallocAsync");
    scratch.reset(memory);
    auto* bytes = static_cast<std::byte*>(memory);
    so_far = {{bytes, merge.heads * row_bytes, row_bytes},
              {bytes + rows * row_bytes, merge.heads * kFloat, kFloat}};
  }

  MergeRows pass{.parts = {}, .count = 0, .merged = so_far, .heads = merge.heads, .dim = merge.dim};
  for (const Result& part : merge.parts) {
    if (pass.count == kMaxParts) {
      sweep(rows * kLanes, pass, stream);
      pass.parts[0] = so_far;
      pass.count = 1;
    }
    pass.parts[pass.count++] = part;
  }
  pass.merged = merge.merged;
  sweep(rows * kLanes, pass, stream);
}

}  // namespace latens::portable
