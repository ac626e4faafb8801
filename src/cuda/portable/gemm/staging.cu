// What comes before and after a tiled GEMM. Each kernel lets the next start at once, so that a GEMM can
// fetch its weights meanwhile.
#include "cuda/common/gemm/dequantize.cuh"
#include "cuda/common/gemm/epilogue.cuh"
#include "cuda/portable/gemm/gemm.h"
#include "cuda/portable/sweep.cuh"

namespace latens::portable {
namespace {

// With 32 registers a thread, a block fits beside one of Hopper's GEMM kernel.
#if __CUDA_ARCH__ == 900
constexpr int kBlocksPerSm = 16;
#else
constexpr int kBlocksPerSm = 1;
#endif
constexpr int kThreads = 128;
constexpr int kBlockTokens = 8;
constexpr int kBlockOctets = kThreads / kBlockTokens;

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

// A thread takes only an octet, as blocks crowd onto the few SMs that the last GEMM left idle. Where x
// `is_ready`, it has the operand type and aligned octets, and needs only moving.
template <DType kType>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm)
    stage_kernel(const __grid_constant__ TiledGemm job, int blocks_across, bool is_ready) {
  ptx::let_next_kernel_start();
  const MatrixView& x = job.gemm.x;
  const Encoding w = job.gemm.w.encoding;
  const int octets = step_values(w) / 32;  // in a chunk
  const int token = static_cast<int>(blockIdx.x / blocks_across * kBlockTokens + threadIdx.x / kBlockOctets);
  const int octet = static_cast<int>(blockIdx.x % blocks_across * kBlockOctets + threadIdx.x % kBlockOctets);
  const int chunk = octet >> (__ffs(octets) - 1);
  const bool inside = token < x.rows && 8 * octet < x.columns;
  const uint4* from = reinterpret_cast<const uint4*>(x.codes_of(token)) + octet;
  uint32_t* to = job.image_of(token / job.tile_tokens, chunk / 4) +
                 (16 * (octet & (octets - 1)) * job.tile_tokens + token % job.tile_tokens * 4 + chunk % 4);
  alignas(16) uint32_t pairs[4] = {};
  const auto store = [&] {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[4 * i * job.tile_tokens] = common::matching_pair(w, pairs, i);
  };
  if (is_ready && inside) ptx::prefetch_to_l2(from);
  ptx::wait_for_prior_kernel();
  if (chunk >= 4 * job.steps) return;
  if (is_ready) {
    if (inside) *reinterpret_cast<uint4*>(pairs) = *from;
    return store();
  }

  const Run run = inside ? x.run(token, octet / 2 * kRun) : Run{};
  float values[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) values[i] = octet % 2 == 0 ? run.at[i] : run.at[i + 8];
#pragma unroll 1
  for (int pass = 0; pass < passes_of(job.gemm); ++pass, to += job.image_of(0, job.steps) - job.image) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float* two = &values[2 * i];
      // Nothing needs rounding: a second pass takes whatever the first leaves.
      pairs[i] = kType == DType::kBFloat16 ? __byte_perm(bits_of(two[0]), bits_of(two[1]), 0x7632)
                                           : common::pack<DType::kFloat16>(two[0], two[1]);
      const float2 taken = common::unpack<kType>(pairs[i]);
      two[0] -= taken.x;
      two[1] -= taken.y;
    }
    store();
  }
}

// A job is a group of a token. The sum's order is fixed.
struct SumSplits {
  TiledGemm job;

  __device__ void operator()(int64_t index) const {
    ptx::let_next_kernel_start();
    const int token = static_cast<int>(index) / job.groups();
    const int group = static_cast<int>(index) % job.groups();
    const common::Epilogue epilogue(job.gemm, group, job.factor);
    float4 sums[] = {common::sum_parts(job.splits, [&](int split) {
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

void stage_tokens(const TiledGemm& job, Stream stream) {
  const MatrixView& x = job.gemm.x;
  const bool is_ready = !is_quantized(x.encoding) && passes_of(job.gemm) == 1 && x.columns % 8 == 0 &&
                        codes_of(x).is_aligned(kChunkBytes);
  const int octets = job.steps * (step_values(job.gemm.w.encoding) / 8);
  const int blocks_across = std::max(1, ceil_div(octets, kBlockOctets));
  const bool half = operand_type(job.gemm) == DType::kFloat16;
  const auto kernel = half ? stage_kernel<DType::kFloat16> : stage_kernel<DType::kBFloat16>;
  // An SM shares out L1 anew only when it is idle, which would keep a GEMM's blocks from starting beside
  // these.
  cuda::check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                   cudaSharedmemCarveoutMaxShared),
              "cudaFuncSetAttribute");
  const dim3 grid(job.token_tiles * (job.tile_tokens / kBlockTokens) * blocks_across);
  cuda::launch(kernel, {grid, kThreads, 0, stream, /*pdl=*/true}, job, blocks_across, is_ready);
}

void sum_splits(const TiledGemm& job, Stream stream) {
  sweep(int64_t{job.gemm.x.rows} * job.groups(), SumSplits{job}, stream);
}

}  // namespace latens::portable
