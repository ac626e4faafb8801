// An indexer's scores on mma.sync. A block keeps a tile of query rows in shared memory, and each of its warps
// passes its own keys by them, with no barrier in the loop.
#include <numeric>

#include "cuda/common/attention/rows.cuh"
#include "cuda/common/attention/softmax.cuh"
#include "cuda/portable/indexer/key_loader.cuh"
#include "cuda/portable/indexer/selection.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;
constexpr int kMaxDim = 576;
constexpr int kRoom = 12;  // slabs of 16 rows, so that three blocks fit in a Hopper SM

struct alignas(16) Row {
  float* scores;
  float factor;  // from a product to a score
  int keys;      // that it sees; none for a spare row
};

// What shared memory holds for 16 rows. Their slabs follow the last of these.
struct Band {
  Row rows[16];
  float running[kThreads];  // each thread's maximum so far in its present block
};

using QuerySlab = uint4[kSlab / 16][32];  // mma's A operand, by step and lane

LATENS_HD int slabs_of(const Scoring& scoring) { return ceil_div(scoring.cache.a.dim, kSlab); }

template <Format kFormat, bool kAligned>
class Scorer {
  using Products = float[4][4];  // [n][2 * (row / 8) + j], of key 8 * n + 2 * quad + j
  // Otherwise the queries already have the keys' type and order.
  static constexpr bool kMatchesQueries = is_quantized(kFormat) && kFormat != Format::kMXFP4;

 public:
  __device__ Scorer(const Scoring& scoring, const ScoringTask& task, std::byte* shared)
      : scoring_(scoring),
        task_(task),
        band_count_(ceil_div(task.item.row_end - task.item.row_begin, 16)),
        bands_(reinterpret_cast<Band*>(shared)),
        queries_(reinterpret_cast<QuerySlab*>(bands_ + band_count_)) {}

  __device__ void run(const Divisor& page_size) {
    const Item& item = task_.item;
    const int span = round_up(ceil_div(item.key_end - item.key_begin, kWarps), scoring_.tiling.grain);
    const int begin = item.key_begin + warp() * span;
    const int end = smaller(begin + span, item.key_end);
    KeyLoader<kFormat, kAligned> loader(scoring_, page_size, task_, begin, end);
    for (int band = warp(); band < band_count_; band += kWarps) stage(band);
    __syncthreads();

    const int slabs = slabs_of(scoring_);
    const int unmasked = scoring_.keys_of_row(item, item.row_begin);
    KeySlab keys{};
    float sums[8] = {};
    for (int key = begin; key < end; key += kLoaderKeys) {
#pragma unroll 1
      for (int band = 0; band < band_count_; ++band) {
        Products products = {};
#pragma unroll 1
        for (int slab = 0; slab < slabs; ++slab) {
          // Keys of one slab stay in registers for all bands. Longer ones come again for each.
          if (band == 0 || slabs > 1) {
            const bool leaves_tile = slabs == 1 || (slab + 1 == slabs && band + 1 == band_count_);
            loader.take(keys, slab + 1 == slabs ? 0 : slab + 1, leaves_tile);
          }
          multiply(products, queries_[band * slabs + slab], keys);
        }
        if constexpr (kFormat == Format::kFP8Block) {
#pragma unroll
          for (int i = 0; i < 16; ++i) products[i / 4][i % 4] *= keys.scales[i / 4][i % 2];
        }
        if (scoring_.sums_heads) {
          add_heads(products, band, key, sums);
        } else {
          if (key + kLoaderKeys > unmasked) mask(products, bands_[band], key);
          raise_blocks(products, bands_[band], key, end);
        }
      }
    }
    __syncthreads();
  }

 private:
  __device__ static int warp() { return ptx::warp_index(); }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }

  // Writes a band's rows, and their queries in the keys' type and order.
  __device__ void stage(int band) const {
    const int slabs = slabs_of(scoring_);
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      const int row = task_.item.row_begin + 16 * band + 8 * half + lane() / 4;
      const QueryRow query = scoring_.query_row(task_.item, task_.kv_head, row);
      const bool spare = row >= task_.item.row_end;
      const bool exists = !spare && query.head < (task_.kv_head + 1) * scoring_.group;
      uint32_t octets[4][4];
      const auto load = [&](int slab) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int channel = kSlab * slab + channel_of<kFormat>(i, lane() % 4);
          const bool present = exists && channel < scoring_.cache.a.dim;
          const auto values =
              Pack<uint16_t, 8>::load(scoring_.q.at(query.token, query.head) + 2 * channel, present ? 8 : 0);
          memcpy(octets[i], &values, sizeof(values));
        }
      };
      const bool rescales = kMatchesQueries && scoring_.q.dtype == DType::kBFloat16;
      uint32_t largest = 0;
#pragma unroll 1
      for (int slab = 0; slab < slabs && rescales; ++slab) {
        load(slab);
        largest = max(largest, common::largest_bf16(octets));
      }
      const int headroom =
          rescales ? common::fp16_headroom(common::across_lanes<1, 4>(largest, common::Larger{})) : 0;
#pragma unroll 1
      for (int slab = 0; slab < slabs; ++slab) {
        load(slab);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if constexpr (kMatchesQueries) common::match_keys<kFormat>(octets[i], scoring_.q.dtype, headroom);
#pragma unroll
          for (int pair = 0; pair < 4; ++pair) {
            uint4& operand = queries_[band * slabs + slab][2 * i + pair / 2][lane()];
            reinterpret_cast<uint32_t*>(&operand)[pair % 2 * 2 + half] = octets[i][pair];
          }
        }
      }
      float factor = scoring_.cache.a.global.of(task_.kv_head) * common::dequantize_factor(kFormat) *
                     power_of_two(-headroom);
      if (scoring_.sums_heads) factor *= exists ? scoring_.weight_of(query) / 2 : 0;
      if (lane() % 4 == 0) {
        bands_[band].rows[8 * half + lane() / 4] = {scoring_.scores_of(query), factor,
                                                    spare ? 0 : scoring_.keys_of_row(task_.item, row)};
      }
    }
  }

  __device__ static void multiply(Products& products, const QuerySlab& queries, const KeySlab& keys) {
#pragma unroll
    for (int step = 0; step < kSlab / 16; ++step) {
      const uint4 words = queries[step][lane()];
      const uint32_t operand[] = {words.x, words.y, words.z, words.w};
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const uint32_t* pairs = keys.pairs[n][step / 2] + step % 2 * 2;
        ptx::mma_16x8x16<common::operand_type(kFormat)>(products[n], operand, pairs[0], pairs[1]);
      }
    }
  }

  __device__ static void mask(Products& products, const Band& band, int first_key) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int seen = band.rows[8 * half + lane() / 4].keys - first_key - lane() % 4 * 2;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i / 2 * 8 + i % 2 >= seen) products[i / 2][2 * half + i % 2] = -kInfinity;
      }
    }
  }

  // Takes 16 keys at a time. Even lanes follow the upper of their two rows, and odd lanes the lower.
  __device__ void raise_blocks(const Products& products, Band& band, int first_key, int end) const {
    const bool odd = lane() % 2 != 0;
    float running = band.running[threadIdx.x];
#pragma unroll
    for (int n = 0; n < 4; n += 2) {
      const int key = first_key + 8 * n;
      const auto largest = [&](int i) {
        return ptx::max_or_nan(ptx::max_or_nan(products[n][i], products[n][i + 1]),
                               ptx::max_or_nan(products[n + 1][i], products[n + 1][i + 1]));
      };
      const float upper = largest(0);
      const float lower = largest(2);
      const float mine = ptx::max_or_nan(odd ? lower : upper, __shfl_xor_sync(~0U, odd ? upper : lower, 1));
      const auto [block, offset] = scoring_.block.divide(key);
      running = offset == 0 ? mine : ptx::max_or_nan(running, mine);
      if (key < end && (offset + 16 == scoring_.block.value || key + 16 >= end)) {
        const float score = ptx::max_or_nan(running, __shfl_xor_sync(~0U, running, 2));
        const Row row = band.rows[lane() % 2 * 8 + lane() / 4];
        if (lane() % 4 < 2 && key - offset < row.keys) row.scores[block] = score * row.factor;
      }
    }
    band.running[threadIdx.x] = running;
  }

  // x + |x| is twice relu(x), and keeps a NaN.
  __device__ void add_heads(const Products& products, int band, int first_key, float (&sums)[8]) const {
    const Row* rows = bands_[band].rows;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float factor = rows[8 * half + lane() / 4].factor;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float product = products[i / 2][2 * half + i % 2];
        sums[i] = fmaf(product + fabsf(product), factor, sums[i]);
      }
    }
    if (scoring_.by_group.divide(16 * band + 16).remainder != 0) return;
    // At each step a lane keeps half of its sums and hands over the rest, so that sum lane / 4 is left.
#pragma unroll
    for (int kept = 4; kept > 0; kept /= 2) {
      const bool high = (lane() & 4 * kept) != 0;
#pragma unroll
      for (int i = 0; i < kept; ++i) {
        sums[i] = (high ? sums[i + kept] : sums[i]) +
                  __shfl_xor_sync(~0U, high ? sums[i] : sums[i + kept], 4 * kept);
      }
    }
    const int key = first_key + lane() / 8 * 8 + lane() % 4 * 2 + lane() / 4 % 2;
    if (key < rows[0].keys) rows[0].scores[key] = sums[0];
#pragma unroll
    for (float& sum : sums) sum = 0;
  }

  const Scoring& scoring_;
  const ScoringTask& task_;
  int band_count_;
  Band* bands_;
  QuerySlab* queries_;
};

// Sixteen-bit codes take as many registers as the keys beside them.
template <Format kFormat, bool kAligned>
__global__ void __launch_bounds__(kThreads, kAligned && !is_16_bit(kFormat) ? 3 : 2)
    score_kernel(const __grid_constant__ Scoring scoring, const __grid_constant__ Divisor page_size) {
  extern __shared__ __align__(16) std::byte shared[];
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  for (int64_t index = blockIdx.x; index < scoring.first_tasks[scoring.requests]; index += gridDim.x) {
    const ScoringTask task = scoring.task(index);
    if (task.item.key_begin < task.item.key_end)
      Scorer<kFormat, kAligned>(scoring, task, shared).run(page_size);
  }
}

template <Format kFormat>
auto kernel_for(const Plane& plane) {
  const auto aligned = [](const Paged& rows, int bytes) {
    return (reinterpret_cast<intptr_t>(rows.data) | rows.page_stride | rows.token_stride | rows.head_stride) %
               bytes ==
           0;
  };
  const bool whole = aligned(plane.codes, 16) && code_bytes(plane) % 16 == 0 && aligned(plane.scales, 2);
  return whole ? score_kernel<kFormat, true> : score_kernel<kFormat, false>;
}

auto kernel_for(const Plane& plane) {
  return common::IndexFormats::dispatch(plane.format,
                                        [&]<Format kFormat>() { return kernel_for<kFormat>(plane); });
}

int most_rows(const Scoring& scoring) { return kRoom / slabs_of(scoring) * 16; }

const char* why_not(const Scoring& scoring) {
  if (!common::IndexFormats::has(scoring.cache.format())) return "a GPU has no kernel for that format";
  const int dim = scoring.cache.a.dim;
  if (dim % 16 != 0 || dim > kMaxDim) return "a GPU takes dimensions in multiples of 16 up to 576";
  if (!scoring.sums_heads)
    return scoring.block.value % 16 == 0 ? nullptr : "a GPU takes a block_size in multiples of 16";
  return scoring.group <= most_rows(scoring) ? nullptr
                                             : "a GPU sums up to 192, 96, 64, 48 and 32 heads, at dimensions "
                                               "up to 128, 256, 384, 512 and 576";
}

ScoringTiling tiling(const Scoring& scoring) {
  const int resident =
      cuda::prepare(kernel_for(scoring.cache.a), kThreads, kRoom * (sizeof(Band) + sizeof(QuerySlab))) *
      cuda::sm_count();
  Scoring tiled = scoring;
  ScoringTiling& tiling = tiled.tiling;
  tiling.token_rows = scoring.sums_heads ? round_up(scoring.group, 16) : scoring.group;
  tiling.tile_rows = most_rows(scoring) - (scoring.sums_heads ? most_rows(scoring) % tiling.token_rows : 0);
  tiling.grain = std::lcm(scoring.block.value, kLoaderKeys);
  // Memory is best kept busy by one wave of long tasks, and the tensor cores by many waves of them.
  const bool tall =
      int64_t{scoring.tokens} * tiling.token_rows >= int64_t{tiling.tile_rows} * scoring.requests;
  const int64_t tiles = tiled.max_tiles();
  tiling.least_keys = tall ? 1024 : 512;
  tiling.tasks = tall                    ? 16 * resident
                 : 4 * tiles <= resident ? resident - static_cast<int>(tiles)
                                         : 4 * resident;
  return tiling;
}

void run(const Scoring& scoring, Stream stream) {
  constexpr int64_t kMaxBlocks = 1 << 20;
  const int tokens = scoring.query_starts != nullptr
                         ? scoring.slice_tokens()
                         : smaller(scoring.slice_tokens(), scoring.tokens_per_request);
  const int bands = ceil_div(smaller(tokens * scoring.tiling.token_rows, scoring.tiling.tile_rows), 16);
  const auto bytes = static_cast<int>(bands * (sizeof(Band) + slabs_of(scoring) * sizeof(QuerySlab)));
  const dim3 grid(static_cast<unsigned>(std::min(scoring.max_tasks(), kMaxBlocks)));
  cuda::launch(kernel_for(scoring.cache.a), {grid, kThreads, bytes, stream, /*pdl=*/true}, scoring,
               Divisor(scoring.cache.page_size));
}

}  // namespace

std::span<const ScoringKernel> scoring_kernels() {
  static constexpr ScoringKernel kKernel{"portable_scores", why_not, tiling, run};
  return {&kKernel, 1};
}

}  // namespace latens::portable
