// What comes before and after a tiled product. Each kernel lets the next start at once, so that a product can
// fetch its weights meanwhile.
#include "cuda/portable/sweep.cuh"
#include "cuda/portable/weights.h"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/expansion.cuh"

namespace latens::portable {
namespace {

constexpr int kThreads = 256;

dim3 blocks_for(int64_t jobs) {
  const int most = 4 * cuda::current_device_attribute(cudaDevAttrMultiProcessorCount);
  return {static_cast<unsigned>(std::min<int64_t>(most, ceil_div<int64_t>(jobs, kThreads)))};
}

struct CopyRows {
  ByteRows from;
  ByteRows to;
  int64_t pieces;  // in a row

  __device__ void operator()(int64_t index) const {
    const int64_t row = index / pieces;
    const int64_t first = index % pieces * kChunkBytes;
    const int count = static_cast<int>(min(from.bytes - first, int64_t{kChunkBytes}));
    Pack<uint8_t, kChunkBytes>::load(from.data + row * from.stride + first, count)
        .store(to.data + row * to.stride + first);
  }
};

// A job is a run of a token. Four tokens go together, so that a warp writes whole sectors.
template <DType kType>
__global__ void __launch_bounds__(kThreads)
    stage_kernel(const __grid_constant__ TiledProduct job, int runs, int64_t jobs) {
  ptx::let_next_kernel_start();
  ptx::wait_for_prior_kernel();
  const MatrixView& x = job.product.x;
  const Encoding w = job.product.w.encoding;
  const int octets = step_values(w) / 32;  // in a chunk
  const int shift = __ffs(octets) - 1;
  for (int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x; index < jobs;
       index += int64_t{gridDim.x} * kThreads) {
    const int token = static_cast<int>(index / 4 / runs * 4 + index % 4);
    const int run = static_cast<int>(index / 4 % runs);
    Run values = token < x.rows && run * kRun < x.columns ? x.run(token, run * kRun) : Run{};
    for (int pass = 0; pass < passes_of(job.product); ++pass) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        uint32_t pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          float* two = &values.at[8 * half + 2 * i];
          pairs[i] = tile::pack<kType>(two[0], two[1]);
          const float2 taken = tile::unpack<kType>(pairs[i]);
          two[0] -= taken.x;
          two[1] -= taken.y;
        }
        const int chunk = (2 * run + half) >> shift;
        const int octet = (2 * run + half) & (octets - 1);
        uint32_t* to = job.image_of(token / job.tile_tokens, pass * job.steps + chunk / 4) +
                       (4 * octet * job.tile_tokens + token % job.tile_tokens) * 4 + chunk % 4;
#pragma unroll
        for (int i = 0; i < 4; ++i) to[4 * i * job.tile_tokens] = tile::matching_pair(w, pairs, i);
      }
    }
  }
}

// A job is a group of a token. The sum's order is fixed.
__global__ void __launch_bounds__(kThreads) sum_kernel(const __grid_constant__ TiledProduct job, int jobs) {
  ptx::let_next_kernel_start();
  ptx::wait_for_prior_kernel();
  for (int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x); index < jobs;
       index += static_cast<int>(gridDim.x) * kThreads) {
    const int token = index / job.groups();
    const int group = index % job.groups();
    const tile::Epilogue epilogue(job.product, group, job.factor);
    constexpr int kAtOnce = 8;
    float4 sum{};
    for (int first = 0; first < job.splits; first += kAtOnce) {
      float4 parts[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        parts[i] = first + i < job.splits
                       ? *reinterpret_cast<const float4*>(job.partial(first + i, token, group))
                       : float4{};
      }
#pragma unroll
      for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    }
    float4 sums[] = {sum};
    epilogue.write({token}, sums);
  }
}

}  // namespace

void copy_rows(const ByteRows& from, const ByteRows& to, int rows, Stream stream) {
  const auto pieces = ceil_div<int64_t>(from.bytes, kChunkBytes);
  sweep(rows * pieces, CopyRows{from, to, pieces}, stream);
}

void stage_tokens(const TiledProduct& job, Stream stream) {
  const int runs = job.steps * (step_values(job.product.w.encoding) / kRun);
  const int64_t jobs = int64_t{job.token_tiles} * job.tile_tokens * runs;
  if (jobs == 0) return;
  const bool half = operand_type(job.product) == DType::kFloat16;
  cuda::launch(half ? stage_kernel<DType::kFloat16> : stage_kernel<DType::kBFloat16>,
               {blocks_for(jobs), kThreads, 0, stream, /*overlap=*/true}, job, runs, jobs);
}

void sum_splits(const TiledProduct& job, Stream stream) {
  const int jobs = job.product.x.rows * job.groups();
  cuda::launch(sum_kernel, {blocks_for(jobs), kThreads, 0, stream, /*overlap=*/true}, job, jobs);
}

}  // namespace latens::portable
