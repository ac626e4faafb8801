// Block-sparse prefill, KV-major. A block's keys and values stay in shared memory while the queries that
// chose it pass in bands of 64 rows. Three consumer warpgroups each take every third band from scores to
// partial result, and so fill the tensor cores between them. A fourth is the producer.
#include <functional>
#include <numeric>

#include "cuda/common/attention/dequantize.cuh"
#include "cuda/common/attention/fetch.cuh"
#include "cuda/common/attention/softmax.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/sm90/attention/attention.h"
#include "cuda/sm90/attention/table.h"

namespace latens::sm90 {
namespace {

constexpr int kKeys = kMaxKvMajorBlock;
constexpr int kBandRows = 64;
constexpr int kConsumers = 3;
constexpr int kSlots = 2 * kConsumers;
constexpr int kThreads = (kConsumers + 1) * ptx::kWarpgroup;
constexpr int kEnd = -1;

struct alignas(16) Band {
  int task;  // its number within this thread block, or kEnd
  float factor;
  int gathers;  // whether any of the task's keys come by cp.async
};

template <int kDim>
struct Shared {
  using Keys = common::Swizzled<2 * kDim, kKeys>;
  using Queries = common::Swizzled<2 * kDim, kBandRows>;

  alignas(1024) std::byte blocks[2][2][Keys::kBytes];  // by stage and plane
  std::byte queries[kSlots][Queries::kBytes];
  uint32_t rows[kSlots][kBandRows];  // a row's partial << 8 | the keys that it sees; 0 for a spare one
  Band bands[kSlots];
  ptx::Barrier loaded[2];
  ptx::Barrier full[kSlots];
  ptx::Barrier empty[kSlots];  // once the band has met the values too
};

template <DType kType, int kDim>
class Producer {
  using Keys = typename Shared<kDim>::Keys;
  using Queries = typename Shared<kDim>::Queries;

 public:
  __device__ Producer(const Problem& problem, const KvMajor& kv_major, const common::TensorMaps& tma,
                      Shared<kDim>& shared, int warp)
      : problem_(problem), kv_major_(kv_major), tma_(tma), shared_(shared), warp_(warp) {}

  // One KV head at a time, so that its queries stay in L2.
  __device__ void run() {
    int tasks = 0;
    int ends[2] = {};  // the bands of all tasks but the last, and of all
    int index = static_cast<int>(blockIdx.x);
    for (int kv_head = 0; kv_head < problem_.cache.heads; ++kv_head) {
      const int count = ptx::uniform(*kv_major_.task_count(kv_head));
      const float factor = problem_.score_scale(kv_head) * problem_.cache.a.global.of(kv_head) * kLog2E;
      for (; index < count; index += static_cast<int>(gridDim.x), ++tasks) {
        const BlockTask task = kv_major_.tasks[int64_t{kv_head} * kv_major_.max_tasks + index];
        const Band band{tasks, factor, load_block(task, kv_head, tasks % 2, ends[0])};
        for (int row = 0; row < ptx::uniform(task.rows); row += kBandRows) {
          load_queries(task, kv_head, row);
          send(band);
        }
        ends[0] = ends[1];
        ends[1] = sent_;
      }
      index -= count;
    }
    for (int consumer = 0; consumer < kConsumers; ++consumer) {
      await_bands(sent_ + 1 - kSlots);
      send({kEnd, 0, 0});
    }
  }

 private:
  __device__ void await_bands(int count) {
    for (; ended_ < count; ++ended_) shared_.empty[ended_ % kSlots].wait(ended_ / kSlots % 2);
  }

  __device__ void send(const Band& band) {
    const int slot = sent_++ % kSlots;
    if (warp_ == 0) shared_.bands[slot] = band;
    shared_.full[slot].hold_for_copies();
    __syncwarp();
    if (ptx::elect_one()) shared_.full[slot].arrive();
    __syncwarp();
  }

  // Waits until `readers` bands have ended. Returns Band::gathers.
  __device__ int load_block(const BlockTask& task, int kv_head, int stage, int readers) {
    const Selection& selection = kv_major_.selection;
    const CacheView& cache = problem_.cache;
    Item item{};
    item.request = task.request;
    item.key_end = smaller(task.key_begin + selection.block,
                           smaller(selection.step.length_of(task.request), selection.step.max_keys));
    const int first_key = task.key_begin + 32 * warp_;
    ptx::Barrier& loaded = shared_.loaded[stage];
    if (is_16_bit(cache.format())) {
      const common::Fetch<32> fetch(problem_, tma_, item, first_key);
      await_bands(readers);
      const uint32_t to = ptx::shared_address(shared_.blocks[stage]) + 32 * warp_ * Keys::kSpan;
      fetch.rows<Keys>(to, cache.a.codes, 0, kv_head, loaded);
      fetch.rows<Keys>(to + Keys::kBytes, cache.b.codes, 1, kv_head, loaded);
      fetch.commit<Keys>(loaded, 2);
      return tma_.box_tokens == 0 || item.key_end - task.key_begin < kKeys ? 1 : 0;
    }
    const int lane = ptx::fresh_lane();
    const bool present = first_key + lane < item.key_end;
    const Place place = present ? problem_.place_of(task.request, first_key + lane, kv_head) : Place{};
    await_bands(readers);
#pragma unroll 1
    for (int plane = 0; plane < 2; ++plane) {
      common::dequantize_row<kType, Keys>(plane == 0 ? cache.a : cache.b, place, present,
                                          shared_.blocks[stage][plane], 32 * warp_ + lane);
    }
    ptx::fence_proxy_async();
    __syncwarp();
    if (ptx::elect_one()) loaded.arrive();
    return 0;
  }

  __device__ void load_queries(const BlockTask& task, int kv_head, int first_row) {
    const int lane = ptx::fresh_lane();
    const int own_row = 16 * warp_ + lane % 16;
    const auto [index, member] = problem_.by_group.divide(smaller(first_row + own_row, task.rows - 1));
    const BlockQuery block_query = kv_major_.block_queries[task.first_query + index];
    await_bands(sent_ + 1 - kSlots);
    const int slot = sent_ % kSlots;
    shared_.rows[slot][own_row] =
        first_row + own_row < task.rows ? (block_query.partial + member) << 8 | block_query.keys : 0;
    const auto own =
        reinterpret_cast<uintptr_t>(problem_.q.at(block_query.token, kv_head * problem_.group + member));
#pragma unroll
    for (int row = 0; row < 16; row += 4) {
      const auto* from =
          reinterpret_cast<const std::byte*>(__shfl_sync(~0U, own, row + lane / 8)) + lane % 8 * 16;
      const uint32_t to = ptx::shared_address(shared_.queries[slot]) +
                          Queries::at(16 * warp_ + row + lane / 8, lane % 8 * 16);
#pragma unroll
      for (int byte = 0; byte < Queries::kRowBytes; byte += Queries::kSpan)
        ptx::copy_async_or_zero<16>(Queries::moved(to, 0, byte), from + byte, true);
    }
  }

  const Problem& problem_;
  const KvMajor& kv_major_;
  const common::TensorMaps& tma_;
  Shared<kDim>& shared_;
  int warp_;
  int sent_ = 0;  // bands
  int ended_ = 0;
};

template <DType kType, int kDim>
class Consumer {
  using Queries = typename Shared<kDim>::Queries;
  using Row = common::SoftmaxRow<kType>;
  using Probs = uint32_t[kKeys / 16][4];

 public:
  __device__ Consumer(const Problem& problem, const KvMajor& kv_major, Shared<kDim>& shared, int warp)
      : problem_(problem), kv_major_(kv_major), shared_(shared), thread_{warp % 4} {}

  __device__ void run(int consumer) {
    float sums[kKeys / 2] = {};  // the scores, and then an output of their size
    float shorter[kDim / 2] = {};
    auto& out = *reinterpret_cast<float (*)[kDim / 2]>(kDim == kKeys ? sums : shorter);
    for (int count = consumer;; count += kConsumers) {
      const int slot = count % kSlots;
      shared_.full[slot].wait(count / kSlots % 2);
      const Band band = shared_.bands[slot];
      const int task = ptx::uniform(band.task);
      if (task == kEnd) return;
      const uint32_t* own = shared_.rows[slot] + 16 * thread_.warp + thread_.row;
      const uint32_t records[] = {own[0], own[8]};
      shared_.loaded[task % 2].wait(task / 2 % 2);
      if (band.gathers != 0) ptx::fence_proxy_async();
      multiply_keys(sums, slot, task % 2);
      Row rows[2];
      Probs probs;
      softmax(sums, band.factor, records, rows, probs);
      multiply_values(out, probs, task % 2);
#pragma unroll
      for (Row& row : rows)
        row.reduce([](float part) { return common::across_lanes<1, 4>(part, std::plus{}); });
      ptx::wgmma_wait<0>();
      ptx::pin(out);
      if (ptx::elect_one()) shared_.empty[slot].arrive();
      store(out, records, rows);
      __syncwarp();
    }
  }

 private:
  __device__ void multiply_keys(float (&scores)[kKeys / 2], int slot, int stage) const {
    const uint32_t first = ptx::shared_address(shared_.queries[slot]) +
                           Queries::at(16 * thread_.warp + thread_.lane % 16, thread_.lane / 16 * 16);
    uint32_t queries[kDim / 16][4];
#pragma unroll
    for (int step = 0; step < kDim / 16; ++step)
      ptx::load_matrices(queries[step], Queries::moved(first, 0, 32 * step));
    const ptx::Matrix keys(ptx::shared_address(shared_.blocks[stage][0]), 16, 1024, true);
    ptx::pin(scores);
    ptx::wgmma_fence();
    ptx::wgmma<kType, false, true>(scores, queries[0], keys);
#pragma unroll
    for (int step = 1; step < kDim / 16; ++step)
      ptx::wgmma<kType>(scores, queries[step], keys + (step / 4 * kKeys * 128 + step % 4 * 32));
    ptx::wgmma_commit();
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
  }

  __device__ void softmax(float (&scores)[kKeys / 2], float factor, const uint32_t (&records)[2],
                          Row (&rows)[2], Probs& probs) const {
    // Only under a positive factor is the largest product the largest score.
    if (problem_.softcap != 0 || !(factor > 0x1p-126F)) [[unlikely]] {
#pragma unroll
      for (float& score : scores)
        score = problem_.softcap != 0 ? common::capped(problem_, score * factor) : score * factor;
      factor = 1;
    }
    const int seen[] = {static_cast<int>(records[0] % 256), static_cast<int>(records[1] % 256)};
    if (__any_sync(~0U, smaller(seen[0], seen[1]) < kKeys)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (i / 4 * 8 + i % 2 >= seen[i / 2 % 2] - 2 * thread_.quad) scores[i] = -kInfinity;
      }
    }
    float factors[] = {factor, factor};
    float rescales[2];
    common::raise_rows(scores, factors, rows, rescales, [] {});
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) {
      Row& row = rows[i / 2 % 2];
      const float pair[] = {row.prob(scores[i], factors[0]), row.prob(scores[i + 1], factors[0])};
      row.total += pair[0] + pair[1];
      probs[i / 8][i / 2 % 4] = common::pack<kType>(pair[0], pair[1]);
    }
  }

  __device__ void multiply_values(float (&out)[kDim / 2], Probs& probs, int stage) const {
    const ptx::Matrix values(ptx::shared_address(shared_.blocks[stage][1]), kKeys * 128, 1024, true);
    ptx::pin(probs);
    ptx::pin(out);
    ptx::wgmma_fence();
    ptx::wgmma<kType, true, true>(out, probs[0], values);
#pragma unroll
    for (int step = 1; step < kKeys / 16; ++step)
      ptx::wgmma<kType, true>(out, probs[step], values + step * 2048);
    ptx::wgmma_commit();
  }

  __device__ void store(const float (&out)[kDim / 2], const uint32_t (&records)[2],
                        const Row (&rows)[2]) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (records[i] == 0) continue;
      const uint32_t partial = records[i] >> 8;
      const float factor = rows[i].normalizer();
      const auto pair = [&](int octet) {
        return common::pack<kType>(out[4 * octet + 2 * i] * factor, out[4 * octet + 2 * i + 1] * factor);
      };
      uint4* to = reinterpret_cast<uint4*>(kv_major_.partial_out) + partial * (kDim / 8) + thread_.quad;
#pragma unroll
      for (int octet = 0; octet < kDim / 8; octet += 4)
        __stcs(to + octet, uint4{pair(octet), pair(octet + 1), pair(octet + 2), pair(octet + 3)});
      if (thread_.quad == 0) kv_major_.partial_lse[partial] = rows[i].lse();
    }
  }

  const Problem& problem_;
  const KvMajor& kv_major_;
  Shared<kDim>& shared_;
  const common::Thread thread_;
};

template <DType kType, int kDim>
__global__ void __launch_bounds__(kThreads, 1)
    sparse_prefill_attention(const __grid_constant__ Problem problem,
                             const __grid_constant__ KvMajor kv_major,
                             const __grid_constant__ common::TensorMaps tma) {
  auto& shared = common::shared_memory<Shared<kDim>>();
  if (threadIdx.x < kSlots) {
    shared.full[threadIdx.x].init(4);
    shared.empty[threadIdx.x].init(4);
    if (threadIdx.x < 2) shared.loaded[threadIdx.x].init(4);
    ptx::fence_proxy_async();
  }
  __syncthreads();
  ptx::wait_for_prior_kernel();
  const int warp = ptx::warp_index();
  if (warp < 4 * kConsumers) {
    ptx::grow_registers<144>();
    Consumer<kType, kDim>(problem, kv_major, shared, warp).run(warp / 4);
  } else {
    ptx::shrink_registers<80>();
    Producer<kType, kDim>(problem, kv_major, tma, shared, warp % 4).run();
  }
}

bool supports(const Problem& problem) {
  const CacheView& cache = problem.cache;
  const Rows& q = problem.q;
  const bool aligned = (reinterpret_cast<intptr_t>(q.data) | q.token_stride | q.head_stride) % 16 == 0;
  const auto takes = [&](int dim) {
    return common::CacheKind{cache.format(), Geometry::per_head(dim, dim)}.takes(cache);
  };
  return aligned && common::HeadFormats::has(cache.format()) && (takes(64) || takes(128));
}

template <int kDim>
void run_at(const Problem& problem, const KvMajor& kv_major, Stream stream) {
  const auto kernel = problem.q.dtype == DType::kBFloat16 ? sparse_prefill_attention<DType::kBFloat16, kDim>
                                                          : sparse_prefill_attention<DType::kFloat16, kDim>;
  // A block need not begin a page, so a TMA copy must divide both.
  const int rows = std::gcd(32, kv_major.selection.block);
  const common::TensorMaps tma =
      is_16_bit(problem.cache.format())
          ? common::make_tensor_maps<typename Shared<kDim>::Keys>(problem, rows, false)
          : common::TensorMaps{};
  cuda::prepare(kernel, kThreads, sizeof(Shared<kDim>));
  const dim3 blocks(cuda::sm_count());
  cuda::launch(kernel, {blocks, kThreads, sizeof(Shared<kDim>), stream, true}, problem, kv_major, tma);
}

void run(const Problem& problem, const KvMajor& kv_major, Stream stream) {
  (problem.cache.a.dim == 64 ? run_at<64> : run_at<128>)(problem, kv_major, stream);
}

}  // namespace

const KvMajorKernel& sparse_prefill_kernel() {
  static constexpr KvMajorKernel kKernel{"sm90_sparse_prefill", 4 * kConsumers * kBandRows, supports, run};
  return kKernel;
}

}  // namespace latens::sm90
