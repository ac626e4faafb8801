// What comes before and after a tiled product. Each kernel lets the next start at once, so that a product can
// fetch its weights meanwhile.
#include "core/knob.h"
#include "cuda/portable/sweep.cuh"
#include "cuda/portable/weights.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/expansion.cuh"

namespace latens::portable {
namespace {

// With 32 registers each, these fit beside a product's block.
constexpr int kThreads = 128;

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

// A thread takes a run of a token. Four tokens go together, so that a warp writes whole sectors.
template <DType kType>
__global__ void __launch_bounds__(kThreads, 16)
    stage_kernel(const __grid_constant__ TiledProduct job, int blocks_per_four, unsigned long long* trace) {
  stamp(trace, 0);
  ptx::let_next_kernel_start();
  const MatrixView& x = job.product.x;
  const Encoding w = job.product.w.encoding;
  const int octets = step_values(w) / 32;  // in a chunk
  const int shift = __ffs(octets) - 1;
  const int token = static_cast<int>(blockIdx.x / blocks_per_four * 4 + threadIdx.x % 4);
  const int run = static_cast<int>((blockIdx.x % blocks_per_four * kThreads + threadIdx.x) / 4);
  uint32_t* image = job.image_of(token / job.tile_tokens, 0) + token % job.tile_tokens * 4;
  const bool has_run = token < job.token_tiles * job.tile_tokens && run < job.steps * 2 * octets;
  ptx::wait_for_prior_kernel();
  stamp(trace, 2);
  if (!has_run) return;

  Run values = token < x.rows && run * kRun < x.columns ? x.run(token, run * kRun) : Run{};
  for (int pass = 0; pass < passes_of(job.product); ++pass) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      uint32_t pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float* two = &values.at[8 * half + 2 * i];
        // Nothing needs rounding: a second pass takes whatever the first leaves.
        pairs[i] = kType == DType::kBFloat16 ? __byte_perm(bits_of(two[0]), bits_of(two[1]), 0x7632)
                                             : tile::pack<DType::kFloat16>(two[0], two[1]);
        const float2 taken = tile::unpack<kType>(pairs[i]);
        two[0] -= taken.x;
        two[1] -= taken.y;
      }
      const int chunk = (2 * run + half) >> shift;
      const int octet = (pass * job.steps + chunk / 4) * octets + ((2 * run + half) & (octets - 1));
      uint32_t* to = image + int64_t{16} * octet * job.tile_tokens + chunk % 4;
#pragma unroll
      for (int i = 0; i < 4; ++i) to[4 * i * job.tile_tokens] = tile::matching_pair(w, pairs, i);
    }
  }
  stamp(trace, 5);
}

// The same where x is of the operand type already, in aligned octets. A thread takes one octet from each of a
// step's four chunks. These blocks crowd onto the SMs that the last product left idle, so few instructions count.
__global__ void __launch_bounds__(kThreads, 16)
    reorder_kernel(const __grid_constant__ TiledProduct job, int blocks_per_eight, unsigned long long* trace) {
  stamp(trace, 0);
  ptx::let_next_kernel_start();
  const MatrixView& x = job.product.x;
  const Encoding w = job.product.w.encoding;
  const int octets = step_values(w) / 32;  // in a chunk
  const int token = static_cast<int>(blockIdx.x / blocks_per_eight * 8 + threadIdx.x % 8);
  const int octet = static_cast<int>((blockIdx.x % blocks_per_eight * kThreads + threadIdx.x) / 8);
  const int first = 4 * octet - 3 * (octet & (octets - 1));
  const int left = token < x.rows ? x.columns / 8 - first : 0;
  const uint4* from = reinterpret_cast<const uint4*>(x.codes_of(token)) + first;
  uint4* to = reinterpret_cast<uint4*>(job.image_of(token / job.tile_tokens, 0)) +
              int64_t{4} * octet * job.tile_tokens + token % job.tile_tokens;
  if (left > 0 && job.early_steps >= 0) ptx::prefetch_to_l2(from);
  ptx::wait_for_prior_kernel();
  stamp(trace, 2);
  if (octet >= job.steps * octets) return;

  alignas(16) uint32_t pairs[4][4];
#pragma unroll
  for (int i = 0; i < 4; ++i) *reinterpret_cast<uint4*>(pairs[i]) = i * octets < left ? from[i * octets] : uint4{};
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const auto pair = [&](int chunk) { return tile::matching_pair(w, pairs[chunk], i); };
    to[i * job.tile_tokens] = {pair(0), pair(1), pair(2), pair(3)};
  }
  stamp(trace, 5);
}

// A job is a group of a token. The sum's order is fixed.
struct SumSplits {
  TiledProduct job;

  __device__ void operator()(int64_t index) const {
    ptx::let_next_kernel_start();
    const int token = static_cast<int>(index) / job.groups();
    const int group = static_cast<int>(index) % job.groups();
    const tile::Epilogue epilogue(job.product, group, job.factor);
    float4 sums[] = {tile::sum_parts(job.splits, [&](int split) {
      return *reinterpret_cast<const float4*>(job.partial(split, token, group));
    })};
    epilogue.write({token}, sums);
  }
};

}  // namespace

void copy_rows(const ByteRows& from, const ByteRows& to, int rows, Stream stream) {
  const auto pieces = ceil_div<int64_t>(from.bytes, kChunkBytes);
  sweep(rows * pieces, CopyRows{from, to, pieces}, stream);
}

void stage_tokens(const TiledProduct& job, Stream stream) {
  const MatrixView& x = job.product.x;
  const bool reorders = knob("REORDER", 1) && !is_quantized(x.encoding) && passes_of(job.product) == 1 && x.columns % 8 == 0 &&
                        codes_of(x).is_aligned(kChunkBytes);
  const bool half = operand_type(job.product) == DType::kFloat16;
  const auto converter = half ? stage_kernel<DType::kFloat16> : stage_kernel<DType::kBFloat16>;
  const auto kernel = reorders ? reorder_kernel : converter;
  const int together = reorders ? 8 : 4;  // tokens, of which a thread takes four values for each
  const int threads = job.steps * (step_values(job.product.w.encoding) / 4);  // for those
  const int across = std::max(1, ceil_div(threads, kThreads));
  const int blocks = job.token_tiles * (job.tile_tokens / together) * across;
  TiledProduct j = job; if (!knob("XPRE", 1)) j.early_steps = -1;
  // An SM shares out L1 anew only when it is idle, which would keep a product's blocks from starting beside
  // these.
  cuda::check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared),
              "cudaFuncSetAttribute");
  cuda::launch(kernel, {dim3(blocks), kThreads, 0, stream, /*overlap=*/true}, j, across, next_trace());
}

void sum_splits(const TiledProduct& job, Stream stream) {
  sweep(int64_t{job.product.x.rows} * job.groups(), SumSplits{job}, stream);
}

}  // namespace latens::portable
