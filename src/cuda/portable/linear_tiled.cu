// `linear` for more than a few tokens, on mma.sync. Features are the tensor cores' rows, expanded in
// registers, and tokens their columns. A quad of threads has four neighbouring features to itself, so weights
// pass through shared memory only to wait there, and each thread's results lie side by side.
#include "cuda/portable/sweep.cuh"
#include "cuda/portable/weights.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/expansion.cuh"
#include "cuda/tile/layout.cuh"

namespace latens::portable {
namespace {

constexpr int kThreads = 128;
constexpr int kRingBytes = 80 * 1024;  // two blocks on an A100, and one on any GPU

template <int kTokens, Encoding kEncoding>
struct Stage {
  tile::Operand<kTokens, step_values(kEncoding)> tokens;
  uint4 chunks[4][kThreads];
  uint8_t scales[kThreads][larger(step_scales(kEncoding), 1)];  // a row for each feature
};

template <class Stage>
constexpr int kStagesOf = smaller(kRingBytes / sizeof(Stage), 8);

// A thread's part in fetching the tokens and its group's weights, step after step.
template <int kTokens, Encoding kEncoding>
class Fetch {
  static constexpr int kValues = step_values(kEncoding);
  static constexpr int kScales = step_scales(kEncoding);

 public:
  __device__ Fetch(const TiledProduct& job, int token_tile, int group, int step)
      : job_(job), image_(job.image_of(token_tile, step)), left_(job.product.w.columns) {
    const Product& product = job.product;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      codes_[i] = product.w.codes_of(product.feature(group, 2, i)) + quad() * kChunkBytes;
    scales_ = product.w.scales_of(product.feature(group, 2, quad()));
    move(step < job.steps ? step : step - job.steps);
  }

  // What lies past a row's end becomes zeros.
  __device__ void next(Stage<kTokens, kEncoding>& stage) {
#pragma unroll
    for (int first = 0; first < static_cast<int>(sizeof(stage.tokens)); first += 16 * kThreads) {
      const uint32_t byte = first + 16 * threadIdx.x;
      if (byte < sizeof(stage.tokens))
        ptx::copy_async_or_zero<16>(ptx::shared_address(&stage.tokens) + byte, image_ + byte / 4, true);
    }
    image_ += sizeof(stage.tokens) / 4;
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

  __device__ void copy(Stage<kTokens, kEncoding>& stage, int bytes, [[maybe_unused]] int scales) const {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      ptx::copy_async_ahead<kChunkBytes>(ptx::shared_address(&stage.chunks[i][threadIdx.x]), codes_[i], bytes);
    if constexpr (kScales > 0)
      ptx::copy_async_ahead<kScales>(ptx::shared_address(stage.scales[threadIdx.x]), scales_, scales);
  }

  const TiledProduct& job_;
  const uint32_t* image_;
  const std::byte* codes_[4];
  const uint8_t* scales_;
  int left_;  // values in a row
};

template <int kTokens, class Weights>
__device__ __forceinline__ void multiply(float (&sums)[2][kTokens / 2], const Stage<kTokens, Weights::kEncoding>& stage) {
  const uint32_t lane = threadIdx.x % 32;
  const uint32_t quad = threadIdx.x % 4;
  alignas(16) uint32_t chunks[4][4];
  uint32_t factors[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    *reinterpret_cast<uint4*>(chunks[i]) = stage.chunks[i][threadIdx.x];
    factors[i] = Weights::factors(
        Weights::load_scales(&stage.scales[threadIdx.x - quad + i][quad * Weights::kScaleBytes]));
  }
#pragma unroll
  for (int slice = 0; slice < 2 * Weights::kOctets; ++slice) {  // of 16 columns
    uint32_t pairs[2][4];
    Weights::slice(pairs[0], chunks, factors, slice);
    Weights::slice(pairs[1], chunks + 2, factors + 2, slice);
#pragma unroll
    for (int first = 0; first < kTokens; first += 16) {
      uint32_t columns[4];
      ptx::load_matrices(columns, ptx::shared_address(stage.tokens.pairs[2 * slice + lane / 8 % 2][first + lane / 16 * 8 + lane % 8]));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        ptx::mma_16x8x16<Weights::kType>(reinterpret_cast<float (&)[4]>(sums[i % 2][first / 2 + i / 2 * 4]),
                                pairs[i % 2], columns[i / 2 * 2], columns[i / 2 * 2 + 1]);
      }
    }
  }
}

// Sums take the ring's place, each thread's apart, so that the loop which writes them need not be unrolled.
template <int kTokens>
__device__ __forceinline__ void write(const TiledProduct& job, const float (&sums)[2][kTokens / 2],
                                      int token_tile, int group, float factor) {
  auto& parked = tile::shared_memory<float4[kTokens / 4][kThreads]>();
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) parked[i][threadIdx.x] = tile::held_sums(sums, i);
  const int first_token = token_tile * kTokens;
  const int count = min(kTokens, job.product.x.rows - first_token);
  const auto token_of = [&](int i) { return first_token + tile::held_token(i); };
  if (job.splits > 1) {
#pragma unroll 4
    for (int i = 0; i < kTokens / 4; ++i) {
      if (token_of(i) >= first_token + count) continue;
      *reinterpret_cast<float4*>(job.partial(static_cast<int>(blockIdx.y), token_of(i), group)) =
          parked[i][threadIdx.x];
    }
    return;
  }
  const tile::Epilogue epilogue(job.product, group, factor);
#pragma unroll 1
  for (int i = 0; 4 * i < count; i += 4) {
    const int tokens[] = {token_of(i), token_of(i) + 1, token_of(i) + 8, token_of(i) + 9};
    float4 fours[] = {parked[i][threadIdx.x], parked[i + 1][threadIdx.x], parked[i + 2][threadIdx.x],
                      parked[i + 3][threadIdx.x]};
    epilogue.write(tokens, fours);
  }
}

template <int kTokens, class Weights>
__global__ void __launch_bounds__(kThreads, 2) tiled_product(const __grid_constant__ TiledProduct job) {
  using Slot = Stage<kTokens, Weights::kEncoding>;
  constexpr int kStages = kStagesOf<Slot>;
  static_assert(kStages >= 3 && kStages * sizeof(Slot) >= sizeof(float) * kTokens * kThreads);
  auto& ring = tile::shared_memory<Slot[kStages]>();
  const tile::TilePlace place(static_cast<int>(blockIdx.x), job.token_tiles(), job.feature_tiles());
  const int split = static_cast<int>(blockIdx.y);
  const int first_step = job.all_steps() * split / job.splits;
  const int steps = job.all_steps() * (split + 1) / job.splits - first_step;
  const int group = place.feature_tile * (kThreads / 4) + static_cast<int>(threadIdx.x / 4);
  Fetch<kTokens, Weights::kEncoding> fetch(job, place.token_tile, group, first_step);
  const auto fill = [&](int step, int stage) {
    if (step < steps) fetch.next(ring[stage]);
    ptx::commit_copies();
  };
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();

#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) fill(step, step);
  float sums[2][kTokens / 2] = {};
  tile::RingCursor<kStages> cursor;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    ptx::wait_for_copies<kStages - 2>();
    __syncthreads();  // it also says that every warp is done with the previous stage
    fill(step + kStages - 1, (cursor.stage == 0 ? kStages : cursor.stage) - 1);
    multiply<kTokens, Weights>(sums, ring[cursor.stage]);
  }
  __syncthreads();
  if (group < job.groups()) write<kTokens>(job, sums, place.token_tile, group, Weights::kFactor);
}

// A job is a group of a token. The sum's order is fixed.
struct SumSplits {
  TiledProduct job;
  float factor;

  __device__ void operator()(int64_t index) const {
    const int token = static_cast<int>(index) / job.groups();
    const int group = static_cast<int>(index) % job.groups();
    const tile::Epilogue epilogue(job.product, group, factor);
    float4 sums[] = {tile::sum_parts(job.splits, [&](int split) {
      return *reinterpret_cast<const float4*>(job.partial(split, token, group));
    })};
    epilogue.write({token}, sums);
  }
};

// The count that ends soonest, where blocks run in waves and time is counted in steps.
int best_splits(const TiledProduct& job, int resident_blocks) {
  constexpr int kBlockCost = 3;  // to fill the ring and write the sums
  constexpr int kSumCost = 3;
  const auto cost = [&](int splits) {
    const auto waves = ceil_div<int64_t>(int64_t{job.token_tiles()} * job.feature_tiles() * splits, resident_blocks);
    return waves * (ceil_div(job.all_steps(), splits) + kBlockCost) + (splits > 1 ? kSumCost : 0);
  };
  int best = 1;
  for (int splits = 2; splits <= job.most_splits; ++splits) {
    if (cost(splits) < cost(best)) best = splits;
  }
  return best;
}

template <int kTokens, class Weights>
TiledKernel plan(TiledProduct& job) {
  using Slot = Stage<kTokens, Weights::kEncoding>;
  constexpr int kBytes = kStagesOf<Slot> * sizeof(Slot);
  job.tile_tokens = kTokens;
  job.tile_features = kThreads;
  job.steps = ceil_div(job.product.w.columns, step_values(Weights::kEncoding));
  job.splits = best_splits(job, cuda::prepare(tiled_product<kTokens, Weights>, kThreads, kBytes) *
                                    cuda::current_device_attribute(cudaDevAttrMultiProcessorCount));
  return [](const TiledProduct& planned, Stream stream) {
    const dim3 grid(planned.token_tiles() * planned.feature_tiles(), planned.splits);
    cuda::launch(tiled_product<kTokens, Weights>, {grid, kThreads, kBytes, stream, /*overlap=*/true}, planned);
    if (planned.splits > 1)
      sweep(planned.product.x.rows * planned.groups(), SumSplits{planned, Weights::kFactor}, stream);
  };
}

}  // namespace

TiledKernel plan_tiles(TiledProduct& job) {
  return tile::with_expansion(job.product, [&]<class Weights>(Weights) {
    return job.product.x.rows <= 16 ? plan<16, Weights>(job) : plan<64, Weights>(job);
  });
}

}  // namespace latens::portable
