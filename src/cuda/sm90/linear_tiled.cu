// `linear` for more than a few tokens, on wgmma. Four warps take turns to fetch, and up to four warpgroups each expand 64
// features into registers, as operand A. Where there are too few tiles for the GPU, K is shared out among
// warpgroups and among the blocks of a cluster, which then add their sums through shared memory.
#include <array>
#include <map>

#include "cuda/ptx/grid.cuh"
#include "cuda/sm90/linear.h"
#include "cuda/sm90/linear_maps.h"
#include "cuda/tile/epilogue.cuh"
#include "cuda/tile/expansion.cuh"
#include "cuda/tile/layout.cuh"

namespace latens::sm90 {
namespace {

constexpr int kRows = 64;  // of a warpgroup
constexpr int kWarpgroups = 4;
constexpr int kThreads = (kWarpgroups + 1) * ptx::kWarpgroup;
constexpr int kMaxStages = 16;
constexpr int kMaxCluster = 8;
constexpr int kScaleSpan = 16;  // the narrowest box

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
      : steps(tokens == kMaxTileTokens && is_4_bit(w) ? 1 : 2),
        span(steps * kStepBytes),
        scale_span(is_4_bit(w) ? kScaleSpan : 0),
        token_bytes(2 * tokens * steps * step_values(w)) {}

  [[nodiscard]] constexpr int bytes(int features) const { return features * (span + scale_span) + token_bytes; }
};

// Warpgroups form teams that take turns at the stages.
constexpr int teams_for(int features) { return kWarpgroups * kRows / features; }

struct Job {
  CUtensorMap codes;
  CUtensorMap scales;
  TiledProduct tiled;
  int token_tiles;
  int feature_tiles;
  int teams;
  int fetchers;
  int stages;  // in the ring. A stage always falls to the same team, and the same fetching warp
  int early, ahead, touch, skip;
  unsigned long long* trace;
};

// Whether TokenCells can read x.
bool is_readable(const Product& product) {
  const MatrixView& x = product.x;
  const bool fp8 = x.encoding == Encoding::kFP8 && product.w.encoding == Encoding::kFP8;
  return (fp8 || !is_quantized(x.encoding)) && passes_of(product) == 1 && x.columns % 8 == 0 && codes_of(x).is_aligned(kChunkBytes);
}

// A lane's part of two steps of 16 tokens, on their way from x to their order in the image. A cell is one octet
// of each of a step's four chunks.
template <class Weights>
class TokenCells {
  static constexpr int kOctets = Weights::kOctets;

 public:
  __device__ TokenCells(const MatrixView& x, int first_token, int step) {
#pragma unroll
    for (int i = 0; i < kOctets; ++i) {
      const std::byte* row = x.codes_of(first_token + token(i));
      const int first = (step + cell(i) / kOctets) * 4 * kOctets + cell(i) % kOctets;
#pragma unroll
      for (int chunk = 0; chunk < 4; ++chunk) {
        const int octet = first + chunk * kOctets;
        const bool inside = first_token + token(i) < x.rows && octet < x.columns / 8;
        uint4& to = *reinterpret_cast<uint4*>(octets_[i][chunk]);
        to = {};
        if (inside && is_fp8(x.encoding)) reinterpret_cast<uint2&>(to) = reinterpret_cast<const uint2*>(row)[octet];
        if (inside && !is_fp8(x.encoding)) to = reinterpret_cast<const uint4*>(row)[octet];
      }
    }
  }

  template <class Tokens>
  __device__ void store(Tokens& to, int first_token, Encoding x) const {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) {
      const auto pair = [&](int chunk) {
        const auto& octet = octets_[i / 4][chunk];
        return is_fp8(x) ? Weights::pair(octet, 0, 0, i % 4) : tile::matching_pair(Weights::kEncoding, octet, i % 4);
      };
      *reinterpret_cast<uint4*>(to.pairs[4 * cell(i / 4) + i % 4][first_token + token(i / 4)]) = {pair(0), pair(1), pair(2), pair(3)};
    }
  }

 private:
  __device__ static bool is_fp8(Encoding x) { return Weights::kEncoding == Encoding::kFP8 && x == Encoding::kFP8; }
  __device__ static int eighth(int i) { return 4 * i + static_cast<int>(threadIdx.x % 32 / 8); }
  __device__ static int cell(int i) { return eighth(i) % (2 * kOctets); }
  __device__ static int token(int i) { return eighth(i) / (2 * kOctets) * 8 + static_cast<int>(threadIdx.x % 8); }

  alignas(16) uint32_t octets_[kOctets][4][4];
};

template <int kTokens, class Weights>
class Tiles {
  static constexpr Encoding kEncoding = Weights::kEncoding;
  static constexpr StageShape kShape{kTokens, kEncoding};
  static constexpr int kSteps = kShape.steps;
  static constexpr int kSpan = kShape.span;
  static constexpr int kScales = step_scales(kEncoding);
  static constexpr int kFours = kTokens / 8;  // tokens for which a thread ends with a group's sums
  using Tokens = tile::Operand<kTokens, kSteps * step_values(kEncoding)>;

 public:
  __device__ Tiles(const Job& job, Shared& shared)
      : job_(job), shared_(shared), features_(job.tiled.tile_features), split_(static_cast<int>(blockIdx.x % job.tiled.splits)) {
    const int all = job.tiled.all_steps() / kSteps;
    begin_ = all * split_ / job.tiled.splits * kSteps;
    end_ = all * (split_ + 1) / job.tiled.splits * kSteps;
  }

  // The staging kernel starts this one only when all before it have ended, so w then needs no wait.
  __device__ void fetch(int warp) const {
    const TiledProduct& tiled = job_.tiled;
    const bool staged = kTokens == kMaxTileTokens || tiled.image != nullptr;
    const int apart = job_.fetchers * kSteps;
    const auto prefetch = [&](int feature_tile, int step) {
      if (step < end_ && ptx::elect_one())
        for_each_box(feature_tile, step, [](const CUtensorMap& map, ptx::Box box, int /*offset*/) { ptx::prefetch_box(&map, box); });
      __syncwarp();
    };
    if (!staged) {
      const tile::TilePlace first(static_cast<int>(blockIdx.x / tiled.splits), job_.token_tiles, job_.feature_tiles);
      for (int i = warp; i < job_.early; i += job_.fetchers) prefetch(first.feature_tile, begin_ + i * kSteps);
      ptx::wait_for_prior_kernel();
      ptx::let_next_kernel_start();
      stamp(job_.trace, 1);
    }
    tile::Cursor cursor{warp};
    int step = begin_ + warp * kSteps;
    for_each_tile([&](const tile::TilePlace& place) {
#pragma unroll 1
      for (; step < end_; step += apart, cursor.advance(job_.fetchers, job_.stages)) {
        ptx::Barrier& full = shared_.full[cursor.stage];
        Tokens& tokens = tokens_in(cursor.stage);
        const auto fetch_weights = [&] {
          shared_.empty[cursor.stage].wait(cursor.lap ^ 1);
          if (ptx::elect_one()) {
            full.arrive_expecting(features_ * (kSpan + (job_.skip & 2 ? 0 : kShape.scale_span)));
            for_each_box(place.feature_tile, step, [&](const CUtensorMap& map, ptx::Box box, int offset) {
              // The next stages want the rest of a line of scales.
              const bool once = !(job_.skip & 24) && job_.token_tiles == 1 && &map == &job_.codes;
              ptx::copy_box(ptx::shared_address(codes_in(cursor.stage)) + offset, &map, box, full, once ? ptx::Eviction::kFirst : ptx::Eviction::kNormal);
            });
          }
          __syncwarp();
          if (job_.ahead > 0) prefetch(place.feature_tile, step + job_.ahead * kSteps);
        };
        if (staged) {
          fetch_weights();
          ptx::wait_for_prior_kernel();
          if (ptx::elect_one()) {
            full.arrive_expecting(sizeof(Tokens));
            ptx::copy_bytes(ptx::shared_address(&tokens), tiled.image_of(place.token_tile, step), sizeof(Tokens), full, ptx::Eviction::kNormal);
          }
        } else {
#pragma unroll 1
          for (int first = 0; first < kTokens; first += 16) {
            const TokenCells<Weights> cells(tiled.product.x, job_.skip & 4 ? 1000 : place.token_tile * kTokens + first, step);
            if (first == 0) fetch_weights();
            cells.store(tokens, first, tiled.product.x.encoding);
          }
          ptx::fence_for_async();
          __syncwarp();
          if (ptx::elect_one()) full.arrive();
        }
        __syncwarp();
      }
      step -= end_ - begin_;
    });
    ptx::let_next_kernel_start();
    stamp(job_.trace, 2);
  }

  // `warp` counts among those that multiply.
  __device__ void multiply(int warp) const {
    const tile::Thread thread{warp % (features_ / 16)};
    const int team = warp / (features_ / 16);
    // Two quads, 8 lanes apart, share a group. This choice of rows keeps their loads free of bank conflicts.
    const bool gated = job_.tiled.product.gated();
    const int half = thread.row / 2 % 2;
    const int group = 4 * thread.warp + (gated ? thread.row % 2 * 2 + thread.row / 4 : thread.row / 4 * 2 + thread.row % 2);
    const int row = gated ? half * (features_ / 2) + 2 * group : 4 * group + 2 * half;
    tile::Cursor cursor{team};
    ptx::wait_for_prior_kernel();
    for_each_tile([&](const tile::TilePlace& place) {
      const auto make_epilogue = [&] {
        return tile::Epilogue(job_.tiled.product, place.feature_tile * (features_ / 4) + group, Weights::kFactor);
      };
      float sums[kTokens / 2] = {};
      const auto add_all = [&] {
#pragma unroll 1
        for (int step = begin_ + team * kSteps; step < end_; step += job_.teams * kSteps) {
          shared_.full[cursor.stage].wait(cursor.lap);
          if (step == begin_) stamp(job_.trace, 3, 128);
          if (!(job_.skip & 1)) add_stage(sums, cursor.stage, step, row, thread.quad);
          if (thread.lane == 0) shared_.empty[cursor.stage].arrive();
          __syncwarp();
          cursor.advance(job_.teams, job_.stages);
        }
        stamp(job_.trace, 4, 128);
      };
      // The epilogue's loads come early where there are registers for them.
      if constexpr (kTokens <= 64) {
        const tile::Epilogue epilogue = make_epilogue();
        add_all();
        write(epilogue, sums, place.token_tile, thread, team);
      } else {
        add_all();
        write(make_epilogue(), sums, place.token_tile, thread, team);
      }
    });
    stamp(job_.trace, 5, 128);
  }

 private:
  // A block has several tiles only if it sums all of K by itself, in one team.
  template <class Visit>
  __device__ void for_each_tile(Visit visit) const {
    const int splits = job_.tiled.splits;
#pragma unroll 1
    for (int index = static_cast<int>(blockIdx.x / splits); index < job_.token_tiles * job_.feature_tiles;
         index += static_cast<int>(gridDim.x / splits)) {
      visit(tile::TilePlace(index, job_.token_tiles, job_.feature_tiles));
    }
  }

  [[nodiscard]] __device__ std::byte* codes_in(int stage) const {
    constexpr StageShape kCopy = kShape;
    return shared_.ring + stage * kCopy.bytes(features_);
  }
  [[nodiscard]] __device__ std::byte* scales_in(int stage) const { return codes_in(stage) + features_ * kSpan; }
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
  __device__ void for_each_box(int feature_tile, int step, Visit visit) const {
    const Product& product = job_.tiled.product;
    const int rows = features_ / 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int first = product.first_feature(job_.skip & 8 ? feature_tile % 8 : feature_tile, rows, half);
      visit(job_.codes, {in_pass(step) * kStepBytes, first, 0, 0}, half * rows * kSpan);
      if (kScales > 0 && !(job_.skip & 2))
        visit(job_.scales, {in_pass(step) * kScales / kScaleSpan * kScaleSpan, first, 0, 0}, features_ * kSpan + half * rows * kScaleSpan);
    }
  }

  // Each batch of slices is expanded while the one before it multiplies.
  __device__ void add_stage(float (&sums)[kTokens / 2], int stage, int step, int row, int quad) const {
    constexpr int kSlices = 2 * Weights::kOctets;  // of 16 columns, in a step
    constexpr int kBatch = smaller(kSlices, 128 / larger(kTokens, 32));
    alignas(16) uint32_t chunks[kSteps][2][4];
    uint32_t factors[kSteps][2];
    const auto load = [&](int part) {
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const uint32_t at = tile::Swizzled<kSpan>::at(row + i, quad * kChunkBytes) ^ part * kStepBytes;
        *reinterpret_cast<uint4*>(chunks[part][i]) = *reinterpret_cast<const uint4*>(codes_in(stage) + at);
        const int scale = (row + i) * kScaleSpan + in_pass(step) * kScales % kScaleSpan + part * kScales + quad * Weights::kScaleBytes;
        factors[part][i] = Weights::factors(Weights::load_scales(reinterpret_cast<const uint8_t*>(scales_in(stage)) + scale));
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
      for (int i = 0; i < kBatch; ++i) Weights::slice(pairs[i], chunks[part], factors[part], first % kSlices + i);
      if (kSteps > 1 && first + kBatch == kSlices) load(kSteps - 1);
      ptx::pin(pairs);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < kBatch; ++i) ptx::wgmma<Weights::kType>(sums, pairs[i], tokens + (first + i) * 32 * kTokens);
      ptx::wgmma_commit();
      ptx::wgmma_wait<1>();
    }
    ptx::wgmma_wait<0>();  // ptxas would let the next stage write registers that a wgmma still reads
    ptx::pin(sums);
  }

  __device__ void write(const tile::Epilogue& epilogue, const float (&sums)[kTokens / 2], int token_tile,
                        const tile::Thread& thread, int team) const {
    // A thread has two features of two tokens, and trades with its partner for four of one.
    const int half = thread.row / 2 % 2;
    float4 fours[kFours];
#pragma unroll
    for (int i = 0; i < kFours; ++i) {
      const float* own = sums + 4 * i;
      const float low = __shfl_xor_sync(~0U, half == 0 ? own[1] : own[0], 8);
      const float high = __shfl_xor_sync(~0U, half == 0 ? own[3] : own[2], 8);
      fours[i] = half == 0 ? float4{own[0], own[2], low, high} : float4{low, high, own[1], own[3]};
    }
    const int parts = job_.tiled.splits * job_.teams;
    const int members = 2 * features_;  // of a team
    auto* parked = reinterpret_cast<float4*>(shared_.ring) + 32 * thread.warp + thread.lane;
    if (parts > 1) {
      ptx::warpgroup_sync(1, job_.teams * features_ / kRows);
#pragma unroll
      for (int i = 0; i < kFours; ++i) parked[(team * kFours + i) * members] = fours[i];
      ptx::cluster_sync();
    }
    constexpr int kAtOnce = kTokens < 64 ? 1 : 2;
    const int count = min(kFours, ceil_div(job_.tiled.product.x.rows - token_tile * kTokens, 8));
#pragma unroll 1
    for (int first = (team * job_.tiled.splits + split_) * kAtOnce; first < count; first += parts * kAtOnce) {
      int tokens[kAtOnce];
      float4 taken[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        tokens[i] = token_tile * kTokens + 8 * (first + i) + 2 * thread.quad + half;
        taken[i] = parts == 1 ? fours[i] : tile::sum_parts(parts, [&](int part) {
          const int shift = job_.teams / 2;  // there are 1, 2 or 4
          return ptx::load_from_block(parked + ((part & (job_.teams - 1)) * kFours + first + i) * members, part >> shift);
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
__global__ void __launch_bounds__(kThreads, 1) tiled_product(const __grid_constant__ Job job) {
  stamp(job.trace, 0);
  Shared& shared = tile::shared_memory<Shared>();
  if (job.touch) { uint32_t v = reinterpret_cast<const uint32_t*>(&job.tiled)[ptx::warp_index() * 16 % (sizeof(TiledProduct) / 4 + 6)]; ptx::pin(v); if (v == 0xdeadbee1) __nanosleep(1); }
  if (threadIdx.x == 32) ptx::prefetch_tensor_map(&job.codes);
  if (threadIdx.x == 64 && is_4_bit(Weights::kEncoding)) ptx::prefetch_tensor_map(&job.scales);
  if (threadIdx.x % 32 == 0 && threadIdx.x / 32 < kMaxStages) {  // a warp would take its lanes one by one
    shared.full[threadIdx.x / 32].init(2);
    shared.empty[threadIdx.x / 32].init(job.tiled.tile_features / 16);
    ptx::fence_for_async();
  }
  __syncthreads();
  const int warp = ptx::warp_index();
  const Tiles<kTokens, Weights> tiles(job, shared);
  if (warp < 4) {
    if constexpr (kTokens == kMaxTileTokens) ptx::shrink_registers<32>();
    if (warp < job.fetchers) tiles.fetch(warp);
  } else {
    if constexpr (kTokens == kMaxTileTokens) ptx::grow_registers<112>();
    tiles.multiply(warp - 4);
  }
}

// How many clusters of each size the device runs at once, at one block for each SM.
const std::array<int, kMaxCluster + 1>& resident_clusters() {
  thread_local std::map<int, std::array<int, kMaxCluster + 1>> known;
  int device = 0;
  cuda::check(cudaGetDevice(&device), "cudaGetDevice");
  if (known.contains(device)) return known[device];
  const auto kernel = tiled_product<16, tile::Expansion<Encoding::kBF16, DType::kBFloat16>>;
  cuda::prepare(kernel, kThreads, sizeof(Shared));
  std::array<int, kMaxCluster + 1> counts{};
  for (unsigned size = 1; size <= kMaxCluster; ++size) {
    cudaLaunchAttribute cluster{cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {size, 1, 1};
    const cudaLaunchConfig_t config{size, kThreads, sizeof(Shared), nullptr, &cluster, 1};
    cuda::check(cudaOccupancyMaxActiveClusters(&counts[size], kernel, &config), "occupancy");
    if (knob("SAY", 0)) printf("clusters of %d: %d\n", size, counts[size]);
  }
  return known[device] = counts;
}

// About the cycles that a job takes, if memory keeps up.
int64_t cost_of(const TiledProduct& job, int clusters) {
  constexpr int kFetchedBytes = 32;  // by an SM in a cycle
  constexpr int kExpansion = 20;     // cycles for a slice
  constexpr int kTile = 1000;
  constexpr int kMeeting = 2000;
  const Encoding w = job.product.w.encoding;
  const StageShape shape(job.tile_tokens, w);
  const int slices = shape.steps * step_values(w) / 16 * job.tile_features / kRows;
  const int stage = std::max(slices * std::max(job.tile_tokens / 2, kExpansion), shape.bytes(job.tile_features) / kFetchedBytes);
  const int teams = teams_for(job.tile_features);
  const int sums = job.tile_features * job.tile_tokens * 4 / kFetchedBytes;
  const int64_t stages = round_up(ceil_div(job.all_steps() / shape.steps, job.splits), teams);
  return ceil_div<int64_t>(int64_t{job.token_tiles()} * job.feature_tiles(), clusters) *
         (stages * stage + kTile + (teams * job.splits > 1 ? kMeeting + sums : 0));
}

template <int kTokens, class Weights>
void run(const TiledProduct& tiled, Stream stream) {
  const MatrixView& w = tiled.product.w;
  const int features = tiled.tile_features;
  const StageShape shape(kTokens, w.encoding);
  const auto map = [&](const ByteRows& rows, int span) { return map_of(rows.data, rows.bytes, span, {{w.rows, rows.stride, features / 2}}); };
  Job job{map(codes_of(w), shape.span), {}, tiled, tiled.token_tiles(), tiled.feature_tiles(), teams_for(features)};
  if (is_4_bit(w.encoding)) job.scales = map(scales_of(w), kScaleSpan);
  job.stages = std::min<int>(knob("STAGES", kMaxStages), sizeof(Shared::ring) / shape.bytes(features)) / job.teams * job.teams;
  while (job.stages % 3 != 0 && job.stages % 4 != 0) job.stages -= job.teams;
  job.fetchers = job.stages % 4 == 0 ? 4 : 3;
  job.early = knob("WFIRST", 4); job.ahead = knob("AHEAD", 0); job.touch = knob("TOUCH", 0); job.skip = knob("SKIP", 0); job.trace = next_trace();
  if (knob("SAY", 0)) printf("[t%d f%d s%d st%d] ", kTokens, features, tiled.splits, job.stages);
  int clusters = job.token_tiles * job.feature_tiles;
  if (job.teams * tiled.splits == 1) clusters = std::min(clusters, resident_clusters()[1]);
  const int threads = ptx::kWarpgroup + job.teams * 2 * features;
  cuda::prepare(tiled_product<kTokens, Weights>, threads, sizeof(Shared));
  cuda::launch(tiled_product<kTokens, Weights>,
               {dim3(clusters * tiled.splits), threads, sizeof(Shared), stream, /*overlap=*/true, tiled.splits}, job);
}

}  // namespace

TiledKernel plan_tiles(TiledProduct& job) {
  const MatrixView& w = job.product.w;
  if (!has_maps(w)) return nullptr;
  const auto& clusters = resident_clusters();
  job.steps = round_up(ceil_div(w.columns, step_values(w.encoding)), 2);
  int64_t least = INT64_MAX;
  TiledProduct trial = job;
  for (trial.tile_tokens = 16; trial.tile_tokens <= kMaxTileTokens; trial.tile_tokens *= 2) {
    for (trial.tile_features = kWarpgroups * kRows; trial.tile_features > 0; trial.tile_features -= kRows) {
      const int bytes = StageShape(trial.tile_tokens, w.encoding).bytes(trial.tile_features);
      if ((teams_for(trial.tile_features) * 2) * bytes > static_cast<int>(sizeof(Shared::ring))) continue;
      for (trial.splits = 1; trial.splits <= kMaxCluster && clusters[trial.splits] > 0; ++trial.splits) {
        if (knob("TT", trial.tile_tokens) != trial.tile_tokens || knob("TF", trial.tile_features) != trial.tile_features || knob("TS", trial.splits) != trial.splits) continue;
        const int64_t cost = cost_of(trial, clusters[trial.splits]);
        if (cost < least) job = trial;
        least = std::min(least, cost);
      }
    }
  }
  if (least == INT64_MAX) throw Error(Error::Kind::kValue, "no such tiling");
  if (job.tile_tokens <= knob("DIRECT", 32) && job.token_tiles() == 1 && is_readable(job.product)) job.image = nullptr;
  return tile::with_expansion(job.product, [&]<class Weights>(Weights) -> TiledKernel {
    if (job.tile_tokens <= 32) return job.tile_tokens == 16 ? run<16, Weights> : run<32, Weights>;
    return job.tile_tokens == 64 ? run<64, Weights> : run<kMaxTileTokens, Weights>;
  });
}

}  // namespace latens::sm90
