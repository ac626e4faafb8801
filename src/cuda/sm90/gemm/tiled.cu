// `linear` for more than a few tokens, on wgmma. One warpgroup is the producer, and up to four consumers each
// dequantize 64 features into registers, as operand A. Where there are too few tiles for the GPU, K is shared
// out among warpgroups and among the blocks of a cluster, which then add their sums through shared memory.
#include <array>
#include <bit>
#include <map>

#include "cuda/common/gemm/dequantize.cuh"
#include "cuda/common/gemm/epilogue.cuh"
#include "cuda/common/layout.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/tma.cuh"
#include "cuda/sm90/gemm/gemm.h"
#include "cuda/sm90/gemm/stage_window.cuh"

namespace latens::sm90 {
namespace {

constexpr int kRows = 64;  // of a warpgroup
constexpr int kWarpgroups = 4;
constexpr int kWgmmaTokens = 128;  // ptxas refuses a wider wgmma in so large a block
constexpr int kMaxStages = 16;
constexpr int kMaxCluster = 8;
constexpr int kScaleSpan = 16;  // the narrowest box

// Only 4-bit weights take long enough to dequantize for the widest tile to gain.
constexpr int most_tokens(Encoding w) { return is_4_bit(w) ? kMaxTileTokens : kWgmmaTokens; }

// The widest tile of tokens leaves registers for one consumer fewer.
constexpr int most_consumers(int tokens) { return kWarpgroups - (tokens > kWgmmaTokens ? 1 : 0); }
constexpr int most_threads(int tokens) { return (most_consumers(tokens) + 1) * ptx::kWarpgroup; }

struct Shared {
  std::byte ring[224 * 1024];  // which leaves room for the next staging kernel's block
  ptx::Barrier full[kMaxStages];
  ptx::Barrier empty[kMaxStages];
};

// A stage holds some steps of a tile: its codes, its scales, and then the tokens.
struct StageShape {
  int steps;
  int span;
  int scale_span;
  int token_bytes;

  // Lines of 128 bytes suit the memory best, but their tokens can be too many for a ring.
  constexpr StageShape(int tokens, Encoding w)
      : steps(tokens >= kWgmmaTokens && is_4_bit(w) ? 1 : 2),
        span(steps * kStepBytes),
        scale_span(is_4_bit(w) ? kScaleSpan : 0),
        token_bytes(2 * tokens * steps * step_values(w)) {}

  [[nodiscard]] constexpr int bytes(int features) const {
    return features * (span + scale_span) + token_bytes;
  }
};

// Consumer warpgroups form partitions of K, which take turns at the stages.
constexpr int partitions_for(int features) { return kWarpgroups * kRows / features; }

int stages_for(int tokens, int features, Encoding w) {
  const int room = static_cast<int>(sizeof(Shared::ring)) / StageShape(tokens, w).bytes(features);
  return std::min(room, kMaxStages) / partitions_for(features) * partitions_for(features);
}

struct Job {
  CUtensorMap codes;
  CUtensorMap scales;
  TiledGemm tiled;
  int partitions;
  int stages;      // in the ring. A stage always falls to the same partition
  int window = 0;  // stages under way
  int early = 0;   // stages asked of L2 while the prior kernel runs
  int clusters = 0;
  bool scales_by_tma = false;  // whether TMA brings them
};

template <int kTokens, class Weights>
class Tiles {
  static constexpr Encoding kEncoding = Weights::kEncoding;
  static constexpr StageShape kShape{kTokens, kEncoding};
  static constexpr int kSteps = kShape.steps;
  static constexpr int kSpan = kShape.span;
  static constexpr int kScales = step_scales(kEncoding);
  static constexpr int kWidth = smaller(kTokens, kWgmmaTokens);  // of a wgmma
  static constexpr int kWgmmas = kTokens / kWidth;               // that share a slice of weights
  static constexpr int kFours = kWidth / 8;  // tokens for which one leaves a thread with a group's sums
  using Tokens = common::Operand<kTokens, kSteps * step_values(kEncoding)>;

 public:
  __device__ Tiles(const Job& job, Shared& shared)
      : job_(job),
        shared_(shared),
        features_(kWgmmas > 1 ? most_consumers(kTokens) * kRows : job.tiled.tile_features),
        split_(static_cast<int>(blockIdx.x % job.tiled.splits)) {
    const int all = job.tiled.all_steps() / kSteps;
    begin_ = all * split_ / job.tiled.splits * kSteps;
    end_ = all * (split_ + 1) / job.tiled.splits * kSteps;
  }

  // One thread calls it.
  __device__ void fetch_weights() const {
    const common::TilePlace first = place_of(first_tile());
#pragma unroll 1
    for (int step = begin_; step < min(end_, begin_ + job_.early * kSteps); step += kSteps)
      for_each_box(first, step, [](const CUtensorMap& map, ptx::Box box, int /*offset*/) {
        ptx::tma_prefetch(&map, box);
      });
    ptx::wait_for_prior_kernel();
    StageWindow window{job_.window};
    for_each_stage([&](const common::TilePlace& place, int step, int stage) {
      window.admit(shared_.full, job_.stages);
      shared_.full[stage].arrive_expecting(features_ * (kSpan + (job_.scales_by_tma ? kScaleSpan : 0)));
      for_each_box(place, step, [&](const CUtensorMap& map, ptx::Box box, int offset) {
        // The next stages want the rest of a line of scales.
        const bool once = job_.tiled.token_tiles == 1 && &map == &job_.codes;
        ptx::tma_load(ptx::shared_address(codes_in(stage)) + offset, &map, box, shared_.full[stage],
                      once ? ptx::Eviction::kFirst : ptx::Eviction::kNormal);
      });
    });
    ptx::let_next_kernel_start();
  }

  // So does another.
  __device__ void fetch_tokens() const {
    for_each_stage([&](const common::TilePlace& place, int step, int stage) {
      const uint32_t* image = job_.tiled.image_of(place.token_tile, step);
      shared_.full[stage].arrive_expecting(sizeof(Tokens));
      ptx::wait_for_prior_kernel();  // only now, with the first copy worked out
      ptx::tma_load_1d(ptx::shared_address(&tokens_in(stage)), image, sizeof(Tokens), shared_.full[stage],
                       ptx::Eviction::kNormal);
    });
  }

  // Two warps call it, where TMA cannot read the scales. Those outside w become zeros.
  __device__ void fetch_scales() const {
    const MatrixView& w = job_.tiled.gemm.w;
    const int rows = features_ / 2;
    ptx::wait_for_prior_kernel();
    for_each_stage([&](const common::TilePlace& place, int step, int stage) {
      const int column = (in_pass(step) + static_cast<int>(threadIdx.x % kSteps)) * kScales;
      const int bytes = max(min(w.columns / block_of(kEncoding) - column, kScales), 0);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int first = job_.tiled.gemm.first_feature(place.feature_tile, rows, half);
        const uint32_t to =
            ptx::shared_address(scales_in(stage)) + half * rows * kScaleSpan + column % kScaleSpan;
#pragma unroll 1
        for (int row = static_cast<int>(threadIdx.x % 64 / kSteps); row < rows; row += 64 / kSteps)
          ptx::copy_async_ahead<kScales>(to + row * kScaleSpan, w.scales_of(first + row) + column,
                                         first + row < w.rows ? bytes : 0);
      }
      shared_.full[stage].hold_for_copies();
      __syncwarp();
      if (ptx::elect_one()) shared_.full[stage].arrive();
    });
  }

  // `warp` counts among those that multiply.
  __device__ void multiply(int warp) const {
    const common::Thread thread{warp % (features_ / 16)};
    const int partition = kWgmmas > 1 ? 0 : warp / (features_ / 16);
    // Two quads, 8 lanes apart, share a group. This choice of rows keeps their loads free of bank conflicts.
    const bool gated = job_.tiled.gemm.gated();
    const int half = thread.row / 2 % 2;
    const int group =
        4 * thread.warp + (gated ? thread.row % 2 * 2 + thread.row / 4 : thread.row / 4 * 2 + thread.row % 2);
    const int row = gated ? half * (features_ / 2) + 2 * group : 4 * group + 2 * half;
    common::RingCursor<> cursor{partition};
    for_each_tile([&](const common::TilePlace& place) {
      ptx::wait_for_prior_kernel();
      const auto make_epilogue = [&] {
        return common::Epilogue(job_.tiled.gemm, place.feature_tile * (features_ / 4) + group,
                                Weights::kFactor);
      };
      float sums[kWgmmas][kWidth / 2] = {};
      const auto add_all = [&] {
#pragma unroll 1
        for (int step = begin_ + partition * kSteps; step < end_; step += job_.partitions * kSteps) {
          shared_.full[cursor.stage].wait(cursor.phase);
          add_stage(sums, cursor.stage, step, row, thread.quad);
          if (thread.lane == 0) shared_.empty[cursor.stage].arrive();
          __syncwarp();
          cursor.advance(job_.partitions, job_.stages);
        }
      };
      // The epilogue's loads come early where there are registers for them.
      if constexpr (kTokens <= 64) {
        const common::Epilogue epilogue = make_epilogue();
        add_all();
        write(epilogue, sums[0], place.token_tile * kTokens, thread, partition);
      } else if constexpr (kWgmmas == 1) {
        add_all();
        write(make_epilogue(), sums[0], place.token_tile * kTokens, thread, partition);
      } else {
        add_all();
        write_wide(make_epilogue, sums, place.token_tile * kTokens, thread);
      }
    });
  }

 private:
  [[nodiscard]] __device__ int first_tile() const { return static_cast<int>(blockIdx.x / job_.tiled.splits); }
  [[nodiscard]] __device__ common::TilePlace place_of(int tile) const {
    return {tile, job_.tiled.token_tiles, job_.tiled.feature_tiles};
  }

  // A block has several tiles only if it sums all of K by itself, in one partition.
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
#pragma unroll 1
    for (int tile = first_tile(); tile < job_.tiled.token_tiles * job_.tiled.feature_tiles;
         tile += job_.clusters)
      visit(place_of(tile));
  }

  // Calls visit(place, step, stage) as each stage falls empty.
  template <class Visit>
  __device__ void for_each_stage(Visit visit) const {
    common::RingCursor<> cursor;
    for_each_tile([&](const common::TilePlace& place) {
#pragma unroll 1
      for (int step = begin_; step < end_; step += kSteps, cursor.advance(1, job_.stages)) {
        shared_.empty[cursor.stage].wait(cursor.phase ^ 1);
        visit(place, step, cursor.stage);
      }
    });
  }

  [[nodiscard]] __device__ std::byte* codes_in(int stage) const {
    constexpr StageShape kCopy = kShape;
    return shared_.ring + stage * kCopy.bytes(features_);
  }
  [[nodiscard]] __device__ std::byte* scales_in(int stage) const {
    return codes_in(stage) + features_ * kSpan;
  }
  [[nodiscard]] __device__ Tokens& tokens_in(int stage) const {
    return *reinterpret_cast<Tokens*>(codes_in(stage + 1) - sizeof(Tokens));
  }

  // The step of w that meets a step of the image.
  [[nodiscard]] __device__ int in_pass(int step) const {
    return kEncoding == Encoding::kMXFP4 && step >= job_.tiled.steps ? step - job_.tiled.steps : step;
  }

  // Calls visit(map, box, offset in the stage). Each half of a tile has its own, as a gate lies far from its
  // partners.
  template <class Visit>
  __device__ void for_each_box(const common::TilePlace& place, int step, Visit visit) const {
    const int rows = features_ / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = job_.tiled.gemm.first_feature(place.feature_tile, rows, half);
      visit(job_.codes, {in_pass(step) * kStepBytes, first, 0, 0}, half * rows * kSpan);
      if (kScales > 0 && job_.scales_by_tma)
        visit(job_.scales, {in_pass(step) * kScales / kScaleSpan * kScaleSpan, first, 0, 0},
              features_ * kSpan + half * rows * kScaleSpan);
    }
  }

  // Each batch of slices is dequantized while the one before it multiplies.
  __device__ void add_stage(float (&sums)[kWgmmas][kWidth / 2], int stage, int step, int row,
                            int quad) const {
    constexpr int kSlices = 2 * Weights::kOctets;  // of 16 columns, in a step
    constexpr int kBatch = smaller(kSlices, 128 / larger(kWidth, 32));
    alignas(16) uint32_t chunks[kSteps][2][4];
    uint32_t factors[kSteps][2];
    const auto load = [&](int part) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t at = common::Swizzled<kSpan>::at(row + i, quad * kChunkBytes) ^ part * kStepBytes;
        *reinterpret_cast<uint4*>(chunks[part][i]) = *reinterpret_cast<const uint4*>(codes_in(stage) + at);
        const int scale = (row + i) * kScaleSpan + in_pass(step) * kScales % kScaleSpan + part * kScales +
                          quad * Weights::kScaleBytes;
        factors[part][i] = Weights::factors(
            Weights::load_scales(reinterpret_cast<const uint8_t*>(scales_in(stage)) + scale));
      }
    };
    load(0);
    const ptx::Matrix tokens = tokens_in(stage).columns(0);
    ptx::pin(sums);
#pragma unroll
    for (int first = 0; first < kSteps * kSlices; first += kBatch) {
      const int part = first / kSlices;
      uint32_t pairs[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        Weights::slice(pairs[i], chunks[part], factors[part], first % kSlices + i);
      if (kSteps > 1 && first + kBatch == kSlices) load(kSteps - 1);
      ptx::pin(pairs);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch * kWgmmas; ++i) {
        ptx::wgmma<Weights::kType>(sums[i % kWgmmas], pairs[i / kWgmmas],
                                   tokens + (first + i / kWgmmas) * 32 * kTokens + i % kWgmmas * 16 * kWidth);
      }
      ptx::wgmma_commit();
      ptx::wgmma_wait<kWgmmas == 1 ? 1 : 0>();  // the widest tile has no registers for a second batch
    }
    ptx::wgmma_wait<0>();  // ptxas would let the next stage write registers that a wgmma still reads
    ptx::pin(sums);
  }

  // A thread has two features of two tokens, and trades with its partner for four of one.
  __device__ static float4 traded(const float* own, int half) {
    const float low = __shfl_xor_sync(~0U, half == 0 ? own[1] : own[0], 8);
    const float high = __shfl_xor_sync(~0U, half == 0 ? own[3] : own[2], 8);
    return half == 0 ? float4{own[0], own[2], low, high} : float4{low, high, own[1], own[3]};
  }

  // The widest tile's sums pass through the room behind its two stages, a quarter at a time. That frees the
  // epilogue's registers, and gives its loop addresses.
  template <class MakeEpilogue>
  __device__ void write_wide(MakeEpilogue make_epilogue, const float (&sums)[kWgmmas][kWidth / 2],
                             int first_token, const common::Thread& thread) const {
    constexpr int kParked = kFours / 2;
    constexpr int kThreads = most_threads(kTokens) - ptx::kWarpgroup;
    constexpr int kUsed = 2 * StageShape(kTokens, kEncoding).bytes(kThreads / 2);
    static_assert(kUsed + sizeof(float4) * kParked * kThreads <= sizeof(Shared::ring));
    auto* parked = reinterpret_cast<float4*>(shared_.ring + kUsed) + 32 * thread.warp + thread.lane;
    const int half = thread.row / 2 % 2;
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
      for (int i = 0; i < kParked; ++i)
        parked[kThreads * i] = traded(sums[quarter / 2] + 4 * (quarter % 2 * kParked + i), half);
      const common::Epilogue epilogue = make_epilogue();
      const auto token = [&](int i) {
        return first_token + 8 * (kParked * quarter + i) + 2 * thread.quad + half;
      };
      if (epilogue.is_plain()) {
#pragma unroll 4
        for (int i = 0; i < kParked; ++i) epilogue.write_plain(token(i), parked[kThreads * i]);
      } else {
#pragma unroll 1
        for (int i = 0; i < kParked; ++i) {
          float4 taken[] = {parked[kThreads * i]};
          epilogue.write({token(i)}, taken);
        }
      }
      __syncwarp();
    }
  }

  __device__ void write(const common::Epilogue& epilogue, const float (&sums)[kWidth / 2], int first_token,
                        const common::Thread& thread, int partition) const {
    const int half = thread.row / 2 % 2;
    float4 fours[kFours];
#pragma unroll
    for (int i = 0; i < kFours; ++i) fours[i] = traded(sums + 4 * i, half);
    const int parts = job_.tiled.splits * job_.partitions;
    const int members = 2 * features_;  // of a partition
    auto* parked = reinterpret_cast<float4*>(shared_.ring) + 32 * thread.warp + thread.lane;
    if (parts > 1) {
      ptx::warpgroup_sync(1, job_.partitions * features_ / kRows);
#pragma unroll
      for (int i = 0; i < kFours; ++i) parked[(partition * kFours + i) * members] = fours[i];
      ptx::release_shared_memory();
      ptx::cluster_meet();
    }
    constexpr int kAtOnce = kTokens < 64 ? 1 : 2;
    const int count = min(kFours, ceil_div(job_.tiled.gemm.x.rows - first_token, 8));
#pragma unroll 1
    for (int first = (partition * job_.tiled.splits + split_) * kAtOnce; first < count;
         first += parts * kAtOnce) {
      int tokens[kAtOnce];
      float4 taken[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        tokens[i] = first_token + 8 * (first + i) + 2 * thread.quad + half;
        taken[i] = parts == 1 ? fours[i] : common::sum_parts(parts, [&](int part) {
          const int shift = job_.partitions / 2;  // there are 1, 2 or 4
          return ptx::load_from_block(
              parked + ((part & (job_.partitions - 1)) * kFours + first + i) * members, part >> shift);
        });
      }
      // Registers have no addresses, so the rest move down. That keeps the loop rolled.
#pragma unroll
      for (int i = kAtOnce; i < kFours; ++i) fours[i - kAtOnce] = fours[i];
      epilogue.write(tokens, taken);
    }
    __syncwarp();
    if (job_.tiled.splits > 1) ptx::cluster_meet();  // a block's sums must outlive the others' loads
  }

  const Job& job_;
  Shared& shared_;
  int features_;
  int split_;
  int begin_;  // steps of the image
  int end_;
};

template <int kTokens, class Weights>
__global__ void __launch_bounds__(most_threads(kTokens), 1) tiled_gemm(const __grid_constant__ Job job) {
  Shared& shared = common::shared_memory<Shared>();
  const bool scales_apart = is_4_bit(Weights::kEncoding) && !job.scales_by_tma;
  if (threadIdx.x % 32 == 0 && threadIdx.x / 32 < kMaxStages) {  // a warp would take its lanes one by one
    shared.full[threadIdx.x / 32].init(scales_apart ? 4 : 2);    // the warps that fetch
    shared.empty[threadIdx.x / 32].init(job.tiled.tile_features / 16);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  const int warp = ptx::warp_index();
  const Tiles<kTokens, Weights> tiles(job, shared);
  if (warp < 4) {
    if constexpr (kTokens >= kWgmmaTokens) ptx::shrink_registers<32>();
    if (warp == 0 && ptx::elect_one()) tiles.fetch_weights();
    if (warp == 1 && ptx::elect_one()) tiles.fetch_tokens();
    if constexpr (is_4_bit(Weights::kEncoding)) {
      if (warp >= 2 && scales_apart) tiles.fetch_scales();
    }
  } else {
    if constexpr (kTokens >= kWgmmaTokens) ptx::grow_registers<kTokens == kWgmmaTokens ? 112 : 160>();
    tiles.multiply(warp - 4);
  }
}

// How many clusters of each size the device runs at once, at one block for each SM.
const std::array<int, kMaxCluster + 1>& resident_clusters() {
  thread_local std::map<int, std::array<int, kMaxCluster + 1>> known;
  int device = 0;
  cuda::check(cudaGetDevice(&device), "cudaGetDevice");
  if (known.contains(device)) return known[device];
  const auto kernel = tiled_gemm<16, common::WeightDequantizer<Encoding::kBF16, DType::kBFloat16>>;
  constexpr int kThreads = most_threads(16);
  cuda::prepare(kernel, kThreads, sizeof(Shared));
  std::array<int, kMaxCluster + 1> counts{};
  for (unsigned size = 1; size <= kMaxCluster; ++size) {
    cudaLaunchAttribute cluster{};
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{size, kThreads, sizeof(Shared), nullptr, &cluster, 1};
    cuda::check(cudaOccupancyMaxActiveClusters(&counts[size], kernel, &config), "occupancy");
  }
  return known[device] = counts;
}

struct GemmTiling {
  int tokens;
  int features;
  int splits;
};

// About the cycles that a GEMM takes. The constants were fitted to an H100's times for 27 shapes.
int64_t cost_of(const Gemm& gemm, const GemmTiling& tiling) {
  constexpr int kDequantize = 20;  // of a slice, on top of its wgmma
  constexpr int kStage = 200;
  constexpr int kFetchedBytes = 40;  // by an SM in a cycle
  constexpr int kWrittenSums = 8;
  constexpr int kTile = 2000;
  constexpr int kMeeting = 2000;
  constexpr int kSplit = 500;
  const Encoding w = gemm.w.encoding;
  const StageShape shape(tiling.tokens, w);
  const int columns = shape.steps * step_values(w);
  const int slices = columns / 16 * tiling.features / kRows;
  const int stage = std::max(slices * (tiling.tokens / 2 + kDequantize) + kStage,
                             shape.bytes(tiling.features) / kFetchedBytes);
  const int64_t stages = ceil_div(passes_of(gemm) * ceil_div(gemm.w.columns, columns), tiling.splits);
  const int meeting =
      partitions_for(tiling.features) * tiling.splits > 1 ? kMeeting + kSplit * tiling.splits : 0;
  const int64_t tiles = int64_t{ceil_div(gemm.x.rows, tiling.tokens)} * gemm.tiles(tiling.features / 2);
  return ceil_div<int64_t>(tiles, resident_clusters()[tiling.splits]) *
         (stages * stage + kTile + meeting + tiling.features * tiling.tokens / kWrittenSums);
}

GemmTiling best_tiling(const Gemm& gemm) {
  GemmTiling best{};
  int64_t least = INT64_MAX;
  for (int tokens = 16; tokens <= most_tokens(gemm.w.encoding); tokens *= 2) {
    for (int features = kWarpgroups * kRows; features > 0; features -= kRows) {
      if (stages_for(tokens, features, gemm.w.encoding) < 2 * partitions_for(features)) continue;
      if (partitions_for(features) * features > most_consumers(tokens) * kRows) continue;
      const int most_splits = tokens > kWgmmaTokens ? 1 : kMaxCluster;
      for (int splits = 1; splits <= most_splits && resident_clusters()[splits] > 0; ++splits) {
        const GemmTiling tiling{tokens, features, splits};
        const int64_t cost = cost_of(gemm, tiling);
        if (cost < least) best = tiling;
        least = std::min(least, cost);
      }
    }
  }
  return best;
}

template <int kTokens, class Weights>
void run(const TiledGemm& tiled, Stream stream) {
  const MatrixView& w = tiled.gemm.w;
  const int features = tiled.tile_features;
  const StageShape shape(kTokens, w.encoding);
  Job job{{}, {}, tiled, partitions_for(features), stages_for(kTokens, features, w.encoding)};
  const auto map = [&](const ByteRows& rows, int span) {
    return common::make_tensor_map(rows.data, {rows.bytes, span}, {{w.rows, rows.stride, features / 2}});
  };
  if (tiled.steps > 0) job.codes = map(codes_of(w), shape.span);
  job.scales_by_tma = scales_of(w).bytes > 0 && common::suits_tma(w);
  if (job.scales_by_tma) job.scales = map(scales_of(w), kScaleSpan);
  const auto stages_in = [&](int kib) { return ceil_div(kib * 1024, features * shape.span); };  // of codes
  job.window = std::min(job.stages, stages_in(is_4_bit(w.encoding) ? 32 : 64));
  job.early = stages_in(32);  // more would hold up the staging of x
  job.clusters = tiled.token_tiles * tiled.feature_tiles;
  if (job.partitions * tiled.splits == 1) job.clusters = std::min(job.clusters, resident_clusters()[1]);
  const int threads = ptx::kWarpgroup + job.partitions * 2 * features;
  cuda::prepare(tiled_gemm<kTokens, Weights>, threads, sizeof(Shared));
  cuda::launch(
      tiled_gemm<kTokens, Weights>,
      {dim3(job.clusters * tiled.splits), threads, sizeof(Shared), stream, /*pdl=*/true, tiled.splits}, job);
}

}  // namespace

TiledKernel tiled_kernel(const Gemm& gemm) {
  const GemmTiling tiling = best_tiling(gemm);
  return common::with_dequantizer(gemm, [&]<class Weights>(Weights) {
    const std::array runs{run<16, Weights>, run<32, Weights>, run<64, Weights>, run<128, Weights>,
                          run<most_tokens(Weights::kEncoding), Weights>};
    return TiledKernel{tiling.tokens,
                       tiling.features,
                       resident_clusters()[1],
                       Weights::kFactor,
                       runs[std::countr_zero(tiling.tokens / 16U)],
                       tiling.splits,
                       /*pairs_steps=*/true};
  });
}

}  // namespace latens::sm90
