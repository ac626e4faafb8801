// Block scores for prefill. Two warpgroups each hold 128 query rows in registers, and a third feeds both from
// a ring of key tiles. While one takes its maxima, the other has the tensor cores.
#include "cuda/ptx/scoring.cuh"
#include "cuda/sm90/scoring.h"
#include "cuda/sm90/table.h"
#include "cuda/tile/fetch.cuh"
#include "cuda/tile/pairs.cuh"

namespace latens::sm90 {
namespace {

constexpr int kDim = 128;
constexpr int kKeys = 128;
constexpr int kRows = 256;
constexpr int kStages = 6;
constexpr int kWarpKeys = kKeys / 4;  // that each loading warp brings
constexpr int kThreads = 3 * ptx::kWarpgroup;
using Layout = tile::Swizzled<2 * kDim, kKeys>;
using Cursor = tile::RingCursor<kStages>;

struct Shared {
  alignas(1024) std::byte keys[kStages][Layout::kBytes];
  ptx::Barrier full[kStages];
  ptx::Barrier empty[kStages];
};

// Every warp of a block walks the same tasks, and passes each of their tiles once.
template <class Visit>
__device__ __forceinline__ void for_each_task(const Scoring& scoring, Visit visit) {
  for (int64_t index = blockIdx.x; ptx::uniform(index < scoring.first_tasks[scoring.requests]);
       index += gridDim.x) {
    ScoringTask task = scoring.task(index);
    Item& item = task.item;
    for (int* value : {&item.key_begin, &item.key_end, &item.row_begin, &item.row_end})
      *value = ptx::uniform(*value);
    if (item.key_begin < item.key_end) visit(task);
  }
}

__device__ __forceinline__ void load_keys(const Scoring& scoring, const tile::Source& source, Shared& shared,
                                          int warp) {
  Cursor cursor;
  for_each_task(scoring, [&](const ScoringTask& task) {
    for (int key = task.item.key_begin; key < task.item.key_end; key += kKeys, cursor.advance()) {
      const tile::Fetch<kWarpKeys> fetch(scoring, source, task.item, key + kWarpKeys * warp);
      shared.empty[cursor.stage].wait(cursor.lap ^ 1);
      const uint32_t to = ptx::shared_address(shared.keys[cursor.stage]) + kWarpKeys * warp * Layout::kSpan;
      fetch.rows<Layout>(to, scoring.cache.a.codes, 0, task.kv_head, shared.full[cursor.stage]);
      fetch.commit<Layout>(shared.full[cursor.stage], 1);
    }
  });
}

// A thread's part of 64 rows. It multiplies two, and writes the scores of one: the lower, if its lane is odd.
template <DType kType>
class Band {
 public:
  __device__ Band(const Scoring& scoring, const ScoringTask& task, int first_row,
                  const tile::Thread& thread) {
    const Item& item = task.item;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row + 16 * thread.warp + thread.row + 8 * half;
      const QueryRow query = scoring.query_row(item, task.kv_head, smaller(row, item.row_end - 1));
      const auto* pairs =
          reinterpret_cast<const uint32_t*>(scoring.q.at(query.token, query.head)) + thread.quad;
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) queries_[i / 2][i % 2 * 2 + half] = pairs[4 * i];
      if (half == thread.quad % 2) {
        scores_ = scoring.scores_of(query);
        keys_ = row < item.row_end ? scoring.keys_of_row(item, row) : 0;
      }
    }
  }

  __device__ void multiply(float (&products)[kKeys / 2], ptx::Matrix keys) {
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step) {
      ptx::wgmma<kType>(products, queries_[step], keys + (step / 4 * kKeys * 128 + step % 4 * 32));
    }
    ptx::wgmma_commit();
  }

  // A block is 2^`shift` keys.
  __device__ void write(float (&products)[kKeys / 2], int first_key, int shift, bool masked) const {
    const int lane = ptx::fresh_lane();
    const bool odd = lane % 2 != 0;
    ptx::pin(products);
    float largest[2][kKeys / 16];  // by row, of each 16 keys
    if (masked) [[unlikely]] {
      const int other = __shfl_xor_sync(~0U, keys_, 1);
      const int key = first_key + lane % 4 * 2;
      const int seen[] = {(odd ? other : keys_) - key, (odd ? keys_ : other) - key};
      fold(largest, [&](int i) { return i / 4 * 8 + i % 2 < seen[i / 2 % 2] ? products[i] : -kInfinity; });
    } else {
      fold(largest, [&](int i) { return products[i]; });
    }
    write_blocks<4>(largest, first_key, shift, lane);
  }

 private:
  template <class Product>
  __device__ static void fold(float (&largest)[2][kKeys / 16], Product product) {
#pragma unroll
    for (int i = 0; i < kKeys / 8; ++i) {
      const int first = i / 2 * 8 + i % 2 * 2;
      largest[i % 2][i / 2] = ptx::max_or_nan(ptx::max_or_nan(product(first), product(first + 1)),
                                              ptx::max_or_nan(product(first + 4), product(first + 5)));
    }
  }

  // Joins neighbouring maxima, which are of 2^kShift keys, until they are a block's.
  template <int kShift>
  __device__ void write_blocks(float (&largest)[2][kKeys / 16], int first_key, int shift, int lane) const {
    constexpr int kBlocks = kKeys >> kShift;
    if constexpr (kBlocks > 1) {
      if (shift > kShift) {
#pragma unroll
        for (int i = 0; i < kBlocks; ++i) {
          largest[i % 2][i / 2] = ptx::max_or_nan(largest[i % 2][i / 2 * 2], largest[i % 2][i / 2 * 2 + 1]);
        }
        return write_blocks<kShift + 1>(largest, first_key, shift, lane);
      }
    }
    const bool odd = lane % 2 != 0;
#pragma unroll
    for (int i = 0; i < kBlocks; ++i) {
      const float upper = largest[0][i];
      const float lower = largest[1][i];
      float score = ptx::max_or_nan(odd ? lower : upper, __shfl_xor_sync(~0U, odd ? upper : lower, 1));
      score = ptx::max_or_nan(score, __shfl_xor_sync(~0U, score, 2));
      if (lane % 4 < 2 && first_key + (i << kShift) < keys_) scores_[(first_key >> kShift) + i] = score;
    }
  }

  uint32_t queries_[kDim / 16][4];
  float* scores_ = nullptr;
  int keys_ = 0;  // that its row sees
};

template <DType kType>
__device__ __forceinline__ void score_rows(const Scoring& scoring, const tile::Source& source, Shared& shared,
                                           int warp) {
  const int shift = __ffs(scoring.block.value) - 1;
  Cursor cursor;
  for_each_task(scoring, [&](const ScoringTask& task) {
    const Item& item = task.item;
    const int first_row = item.row_begin + warp / 4 * 128;
    const tile::Thread thread{warp % 4, ptx::fresh_lane()};
    Band<kType> first(scoring, task, first_row, thread);
    Band<kType> second(scoring, task, first_row + 64, thread);
    const int unmasked = ptx::uniform(scoring.keys_of_row(item, first_row));
    for (int key = item.key_begin; key < item.key_end; key += kKeys, cursor.advance()) {
      const auto release = [&] {
        __syncwarp();
        if (ptx::fresh_lane() == 0) shared.empty[cursor.stage].arrive();
      };
      shared.full[cursor.stage].wait(cursor.lap);
      if (first_row >= item.row_end) {
        release();
        continue;
      }
      if (source.box_tokens == 0 || key + kKeys > item.key_end)
        ptx::fence_for_async();  // it came by cp.async
      const ptx::Matrix keys(ptx::shared_address(shared.keys[cursor.stage]), 16, 1024, true);
      float products[2][kKeys / 2] = {};
      ptx::pin(products);
      ptx::wgmma_fence();
      first.multiply(products[0], keys);
      second.multiply(products[1], keys);
      ptx::wgmma_wait<1>();
      first.write(products[0], key, shift, key + kKeys > unmasked);
      ptx::wgmma_wait<0>();
      release();
      second.write(products[1], key, shift, key + kKeys > unmasked);
    }
  });
}

template <DType kType>
__global__ void __launch_bounds__(kThreads, 1)
    tall_scores(const __grid_constant__ Scoring scoring, const __grid_constant__ tile::Source source) {
  auto& shared = tile::shared_memory<Shared>();
  if (threadIdx.x < kStages) {
    shared.full[threadIdx.x].init(4);
    shared.empty[threadIdx.x].init(8);
    ptx::fence_for_async();
  }
  __syncthreads();
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
  const int warp = ptx::warp_index();
  if (warp < 8) {
    ptx::grow_registers<232>();
    score_rows<kType>(scoring, source, shared, warp);
  } else {
    ptx::shrink_registers<40>();
    load_keys(scoring, source, shared, warp - 8);
  }
}

const char* why_not(const Scoring& scoring) {
  const CacheView& cache = scoring.cache;
  if (scoring.sums_heads) return "it gives block scores alone";
  if (!tile::is_16_bit(cache.format()) || cache.a.dim != kDim)
    return "it takes bf16 and fp16 at head_dim 128";
  if (scoring.block.value < 16 || kKeys % scoring.block.value != 0)
    return "it takes a block_size of 16, 32, 64 or 128";
  const Rows& q = scoring.q;
  if ((reinterpret_cast<intptr_t>(q.data) | q.token_stride | q.head_stride) % 4 != 0) {
    return "index_q's address and strides must be multiples of 4 bytes";
  }
  return is_copyable(cache, cache.a.codes, 16)
             ? nullptr
             : "the cache's address and strides must be positive multiples of 16 bytes";
}

int multiprocessors() { return cuda::current_device_attribute(cudaDevAttrMultiProcessorCount); }

// Tasks are dealt out in turn, so each block needs many for the last to cost little.
Tiling tiling(const Scoring& scoring) {
  return {scoring.group, kRows, kKeys, 16 * kKeys, 64 * multiprocessors()};
}

void run(const Scoring& scoring, Stream stream) {
  const auto kernel =
      scoring.q.dtype == DType::kBFloat16 ? tall_scores<DType::kBFloat16> : tall_scores<DType::kFloat16>;
  cuda::prepare(kernel, kThreads, sizeof(Shared));
  const dim3 grid(static_cast<unsigned>(std::min<int64_t>(scoring.max_tasks(), multiprocessors())));
  cuda::launch(kernel, {grid, kThreads, sizeof(Shared), stream, /*overlap=*/true}, scoring,
               tile::make_source<Layout>(scoring, kWarpKeys, false));
}

}  // namespace

const ScoringKernel& scoring_kernel() {
  static constexpr ScoringKernel kKernel{why_not, tiling, run};
  return kKernel;
}

}  // namespace latens::sm90
