// The mainloop of `linear` for more than a few tokens. Features are the tensor cores' rows, expanded in
// registers, and tokens their columns. A quad of threads has four neighbouring features to itself, so weights
// pass through shared memory only to wait there, and each thread's results lie side by side.
//
// A backend's Core brings the tokens' image to shared memory, and multiplies.
#pragma once

#include "cuda/runtime.h"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/expansion.cuh"
#include "cuda/tile/layout.cuh"

namespace latens::tile {

template <class Core, class Weights>
struct ProductRing {
  static constexpr Encoding kEncoding = Weights::kEncoding;

  struct Stage {
    Operand<Core::kTokens, step_values(kEncoding)> tokens;
    uint4 chunks[4][Core::kThreads];
    uint8_t scales[Core::kThreads][larger(step_scales(kEncoding), 1)];  // a row for each feature
  };

  static constexpr int kStages =
      smaller(Core::kSharedBytes / (sizeof(Stage) + sizeof(typename Core::Signal)), 8);
  static_assert(kStages >= 3);

  Stage stages[kStages];
  typename Core::Signal signals[kStages];
};

// A thread's part in fetching its group's weights, step after step.
template <class Ring>
class GroupFetch {
  static constexpr Encoding kEncoding = Ring::kEncoding;
  static constexpr int kValues = step_values(kEncoding);
  static constexpr int kScales = step_scales(kEncoding);

 public:
  __device__ GroupFetch(const TiledProduct& job, int group, int step)
      : job_(job), left_(job.product.w.columns) {
    const Product& product = job.product;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      codes_[i] = product.w.codes_of(product.feature(group, 2, i)) + quad() * kChunkBytes;
    scales_ = product.w.scales_of(product.feature(group, 2, quad()));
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

  const TiledProduct& job_;
  const std::byte* codes_[4];
  const uint8_t* scales_;
  int left_;  // values in a row
};

// Sums take the ring's place, each thread's apart, so that the loop which writes them need not be unrolled.
template <class Core>
struct ParkedSums {
  float4 of[Core::kTokens / 4][Core::kThreads];
};

template <class Core>
__device__ __forceinline__ void write_sums(const TiledProduct& job, const float (&sums)[2][Core::kTokens / 2],
                                           ParkedSums<Core>& parked, int token_tile, int group) {
#pragma unroll
  for (int i = 0; i < Core::kTokens / 4; ++i) parked.of[i][threadIdx.x] = held_sums(sums, i);
  const int first_token = token_tile * Core::kTokens;
  const int count = min(Core::kTokens, job.product.x.rows - first_token);
  const auto token_of = [&](int i) { return first_token + held_token(i); };
  if (job.splits > 1) {
#pragma unroll 4
    for (int i = 0; i < Core::kTokens / 4; ++i) {
      if (token_of(i) >= first_token + count) continue;
      *reinterpret_cast<float4*>(job.partial(static_cast<int>(blockIdx.y), token_of(i), group)) =
          parked.of[i][threadIdx.x];
    }
    return;
  }
  const Epilogue epilogue(job.product, group, job.factor);
#pragma unroll 1
  for (int i = 0; 4 * i < count; i += 4) {
    const int tokens[] = {token_of(i), token_of(i) + 1, token_of(i) + 8, token_of(i) + 9};
    float4 fours[] = {parked.of[i][threadIdx.x], parked.of[i + 1][threadIdx.x], parked.of[i + 2][threadIdx.x],
                      parked.of[i + 3][threadIdx.x]};
    epilogue.write(tokens, fours);
  }
}

template <class Core, class Weights>
__global__ void __launch_bounds__(Core::kThreads, Core::kBlocksPerSm)
    tiled_product(const __grid_constant__ TiledProduct job) {
  using Ring = ProductRing<Core, Weights>;
  constexpr int kStages = Ring::kStages;
  static_assert(sizeof(ParkedSums<Core>) <= sizeof(Ring::stages));
  Ring& ring = shared_memory<Ring>();
  const Product& product = job.product;
  const TilePlace place(static_cast<int>(blockIdx.x), job.token_tiles, job.feature_tiles);
  const int split = static_cast<int>(blockIdx.y);
  const int first_step = job.all_steps() * split / job.splits;
  const int steps = job.all_steps() * (split + 1) / job.splits - first_step;
  const int group = place.feature_tile * (Core::kThreads / 4) + static_cast<int>(threadIdx.x / 4);
  const int quad = static_cast<int>(threadIdx.x % 4);
  const int first_in_pass = first_step < job.steps ? first_step : first_step - job.steps;
  GroupFetch<Ring> weights(job, group, first_in_pass);

  Core::initialize(ring.signals);
  if (place.token_tile == 0) {
    prefetch_feature<Weights::kEncoding>(product.w, product.feature(group, 2, quad), first_in_pass,
                                         min(steps, job.early_steps));
  }
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();

  const uint32_t* image = job.image_of(place.token_tile, first_step);
  const auto fetch_tokens = [&](int step, int stage) {
    auto& tokens = ring.stages[stage].tokens;
    if (step < steps) Core::fetch(tokens, image + step * (sizeof(tokens) / 4), ring.signals[stage]);
  };
  const auto fetch_weights = [&](int step, int stage) {
    if (step < steps) weights.next(ring.stages[stage]);
    ptx::commit_copies();
  };
#pragma unroll 1
  for (int step = 0; step < kStages - 1; ++step) {
    fetch_tokens(step, step);
    fetch_weights(step, step);
  }

  float sums[2][Core::kTokens / 2] = {};
  ptx::pin(sums);
  RingCursor<kStages> cursor;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, cursor.advance()) {
    const auto& stage = ring.stages[cursor.stage];
    ptx::wait_for_copies<kStages - 2>();
    Core::await(ring.signals[cursor.stage], cursor.lap);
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
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i / 4 * 2 + i % 2;
        pairs[i / 4][i % 4] = Weights::pair(chunks[row], factors[row], slice / 2, slice % 2 * 2 + i % 4 / 2);
      }
      Core::template multiply<Weights::kType>(sums, pairs, stage.tokens, slice);
      // In two parts, each short enough to hide behind a slice.
      const int previous = (cursor.stage == 0 ? kStages : cursor.stage) - 1;
      if (slice == 0) {
        Core::release_previous();
        fetch_tokens(step + kStages - 1, previous);
      }
      if (slice == 1) fetch_weights(step + kStages - 1, previous);
    }
    // ptxas would let the next step write the registers that this one's last wgmma still reads.
    Core::drain(sums);
  }

  __syncthreads();
  if (group < job.groups())
    write_sums<Core>(job, sums, shared_memory<ParkedSums<Core>>(), place.token_tile, group);
}

template <class Core>
TiledKernel tiled_kernel(const Product& product) {
  return with_expansion(product, []<class Weights>(Weights) {
    constexpr int kBytes = sizeof(ProductRing<Core, Weights>);
    const auto run = [](const TiledProduct& job, Stream stream) {
      const dim3 grid(job.token_tiles * job.feature_tiles, job.splits);
      cuda::launch(tiled_product<Core, Weights>, {grid, Core::kThreads, kBytes, stream, /*overlap=*/true},
                   job);
    };
    const int per_sm = cuda::prepare(tiled_product<Core, Weights>, Core::kThreads, kBytes);
    return TiledKernel{Core::kTokens, Core::kThreads,
                       per_sm * cuda::current_device_attribute(cudaDevAttrMultiProcessorCount),
                       Weights::kFactor, run};
  });
}

}  // namespace latens::tile
