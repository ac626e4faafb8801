// The prefill kernel's producer warpgroups, which claim its tasks and fill its shared memory.
#pragma once

#include "cuda/sm90/attention/prefill/places.cuh"
#include "cuda/sm90/attention/prefill/stage.cuh"

namespace latens::sm90 {

template <class Config>
class PrefillProducer {
  static constexpr int kKeys = Config::kKeys;
  static constexpr int kWarpKeys = kKeys / 4;
  // Codes are fetched this far ahead of their dequantization, and 16-bit keys ahead of their values.
  static constexpr bool kPlain = Config::Values::kCodeStages == 0;
  static constexpr int kLead = larger(Config::Values::kCodeStages, 1) * kKeys;
  using Fetch = common::Fetch<kWarpKeys>;

 public:
  __device__ PrefillProducer(const Problem& problem, const WorkList& work, const common::TensorMaps& tma,
                             typename Config::Shared& shared, int warp)
      : problem_(problem), work_(work), tma_(tma), shared_(shared), warp_(warp % 4), producer_(warp / 4) {}

  __device__ void run() {
    if constexpr (Config::kSetsUpApart) {
      producer_ == 0 ? load_tiles() : set_up_tasks();
    } else {
      do_both();
    }
  }

 private:
  // Named barriers. PrefillConsumer has those between.
  static constexpr int kTicket = 1;
  static constexpr int kTaskFound = 6;
  // Of the warpgroups, those that share each job.
  static constexpr int kSharers = Config::kSetsUpApart ? 1 : Config::kProducers;

  __device__ static int lane() { return ptx::fresh_lane(); }
  [[nodiscard]] __device__ bool is_first() const { return kSharers == 1 || producer_ == 0; }
  [[nodiscard]] __device__ bool is_last() const { return kSharers == 1 || producer_ == 1; }

  __device__ static int end_of(KeyRange keys) {
    return keys.begin < keys.end ? round_up(keys.end, +kKeys) + kLead : 0;
  }

  __device__ void set_up_tasks() {
    for (uint32_t count = 0;; ++count) {
      const bool found = find_task(count == 0 ? static_cast<int>(blockIdx.x) : claim(count), count);
      // Queries that stay in shared memory free their place too late for the first keys to wait.
      const bool keys_first = !Config::kHoldsQueries || count == 0;
      if (keys_first) ptx::warpgroup_sync(kTaskFound, 2);
      start_task(count);
      if (!keys_first) ptx::warpgroup_sync(kTaskFound, 2);
      if (!found) return;
    }
  }

  __device__ void load_tiles() {
    for (int place = 0;; place = ptx::uniform((place + 1) % 4)) {
      ptx::warpgroup_sync(kTaskFound, 2);
      const PrefillTask& task = shared_.tasks[place];
      if (ptx::uniform(task.kv_head) == kNoTask) return;
      const KeyRange keys = uniform(task.keys);
      TilePlaces<kKeys> places(problem_, tma_, task.item, shared_.runs[kSharers == 1 ? 0 : producer_][warp_]);
      Fetch fetch(tma_);
      for (int key = keys.begin, end = end_of(keys); key < end; key += kKeys)
        step(task, keys, key, places, fetch);
    }
  }

  __device__ void do_both() {
    find_task(static_cast<int>(blockIdx.x), 0);
    start_task(0);
    for (uint32_t count = 0;; ++count) {
      const PrefillTask& task = shared_.tasks[count % 4];
      if (ptx::uniform(task.kv_head) == kNoTask) return;
      const KeyRange keys = uniform(task.keys);
      const int end = end_of(keys);
      // The next task is set up in two halves, each while a stage is still in use. The second needs the
      // place of the queries.
      const int first_half = smaller(end, keys.begin + kKeys + kLead);
      const int second_half = Config::kFreesQueries ? smaller(end, first_half + kKeys) : end;
      TilePlaces<kKeys> places(problem_, tma_, task.item, shared_.runs[kSharers == 1 ? 0 : producer_][warp_]);
      Fetch fetch(tma_);
      for (int key = keys.begin;; key += kKeys) {
        if (key == first_half) find_task(claim(count), count + 1);
        if (key == second_half) start_task(count + 1);
        if (key == end) break;
        step(task, keys, key, places, fetch);
      }
    }
  }

  [[nodiscard]] __device__ int items() const { return work_.shares[work_.tiling.teams]; }

  // There is one claim for each ticket, so the counter wraps to zero for the next call.
  [[nodiscard]] __device__ int claim(uint32_t count) const {
    const unsigned last = items() * problem_.cache.heads - 1;
    if (warp_ == 0 && is_first() && ptx::elect_one())
      shared_.ticket[count % 2] = atomicInc(work_.counter, last);
    __syncwarp();
    ptx::warpgroup_sync(kTicket, kSharers);
    return ptx::uniform(static_cast<int>(gridDim.x + shared_.ticket[count % 2]));
  }

  // Tickets run through one KV head at a time, so that its keys stay in L2 and decodes alternate with
  // prefills, and through the items backwards, so that a causal request's longest come first. Share 0, if
  // it is not all, comes last and for all heads at once.
  // Returns whether there is a task. Every warp writes it, for its own use too.
  __device__ bool find_task(int ticket, uint32_t place) const {
    PrefillTask& task = shared_.tasks[place % 4];
    const int heads = problem_.cache.heads;
    const int count = items();
    const int last = work_.shares[1] < count ? work_.shares[1] : 0;
    if (ptx::uniform(ticket >= count * heads)) {
      task.kv_head = kNoTask;
      return false;
    }
    const bool by_head = ticket < (count - last) * heads;
    const auto period = static_cast<unsigned>(by_head ? count - last : heads);
    const auto kv_head = static_cast<int>(by_head ? ticket / period : ticket % period);
    const auto back = static_cast<int>(by_head ? ticket % period : ticket / period);
    Item item = problem_.of_head(work_.items[count - 1 - back], kv_head);
    item.row_end = problem_.row_end(item);
    task.item = item;
    task.kv_head = kv_head;
    const int begin = problem_.visible(item, item.row_begin).begin;
    const int end = problem_.visible(item, larger(item.row_begin, item.row_end - 1)).end;
    const bool has_keys = item.row_begin < item.row_end && begin < end;
    task.keys = has_keys ? KeyRange{begin / kKeys * kKeys, end} : KeyRange{};
    task.gathers = tma_.box_tokens == 0 || (problem_.first_used_key(item) | item.key_end) % kKeys != 0;
    task.out_dtype = item.partial == kWhole ? problem_.out.dtype : DType::kFloat32;
    const common::Factors factors = common::factors_for<Config::kFormat, false>(problem_, kv_head);
    constexpr float kUnit =
        Config::kFp8Products ? e4m3_unit(Config::kFormat) / common::dequantize_factor(Config::kFormat) : 1;
    task.negates = factors.score < 0;
    task.score_factor = fmaxf(fabsf(factors.score * kUnit), 0x1p-126F);
    task.out_factor = factors.out * kUnit;
    return true;
  }

  __device__ void start_task(uint32_t count) {
    const PrefillTask& task = shared_.tasks[count % 4];
    __syncwarp();
    shared_.queries_empty.wait(count % 2 ^ 1);
    if (ptx::uniform(task.kv_head != kNoTask && task.item.row_begin + warp_ / 2 * 64 < task.item.row_end)) {
      if (is_first()) load_queries(task);
      if (is_last()) describe_rows(task, count % 2);
    }
    shared_.queries_full.hold_for_copies();
    __syncwarp();
    if (ptx::elect_one()) shared_.queries_full.arrive();
    __syncwarp();
  }

  __device__ void describe_rows(const PrefillTask& task, uint32_t place) {
    const int index = 32 * warp_ + lane();
    if constexpr (Config::kHasRoomForRows)
      shared_.rows[place][index] = PrefillRow(problem_, work_, task, index);
    const int first = task.item.row_begin + index;
    if (index % 16 == 0)
      shared_.unmasked[place][index / 16] =
          problem_.seen_by_all(task.item, first, smaller(first + 16, task.item.row_end));
  }

  // Spare rows repeat the last, so that they move no running max.
  __device__ void load_queries(const PrefillTask& task) {
    using Layout = typename Config::QueryLayout;
    constexpr int kLanes = Layout::kSpan / 16;  // that share a row
    const Item& item = task.item;
    const int me = lane();
    const QueryRow query =
        problem_.source_row(item, task.kv_head, smaller(item.row_begin + 32 * warp_ + me, item.row_end - 1));
    const auto mine = reinterpret_cast<uintptr_t>(problem_.q.at(query.token, query.head));
    const int row_bytes =
        Layout::kRowBytes / (Config::kFp8Products && problem_.q.dtype == DType::kE4M3 ? 2 : 1);
    const auto copy_rows = [&](auto copy) {
#pragma unroll 1
      for (int first = 0; first < 32; first += 32 / kLanes) {
        const int row = first + me / kLanes;
        const auto* from = reinterpret_cast<const std::byte*>(__shfl_sync(~0U, mine, row)) + me % kLanes * 16;
        const uint32_t to = Layout::at(32 * warp_ + row, me % kLanes * 16);
#pragma unroll
        for (int byte = 0; byte < Layout::kRowBytes; byte += Layout::kSpan) {
          if (!Config::kFp8Products || byte + me % kLanes * 16 < row_bytes)
            copy(shared_.queries + Layout::moved(to, 0, byte), from + byte);
        }
        __syncwarp();
      }
    };
    if (__all_sync(~0U, mine % 16 == 0)) {
      copy_rows([](std::byte* to, const std::byte* from) {
        ptx::copy_async_or_zero<16>(ptx::shared_address(to), from, true);
      });
    } else {
      copy_rows([](std::byte* to, const std::byte* from) { common::copy_chunk(to, from, true); });
    }
  }

  __device__ void step(const PrefillTask& task, KeyRange keys, int key, TilePlaces<kKeys>& places,
                       Fetch& fetch) {
    const bool fills = key >= keys.begin + kLead;
    const bool fetches = key < keys.end;
    const Fetch before = fetch;
    if (const int own = key + kWarpKeys * warp_; fetches)
      fetch = Config::kHasRoomForRows ? places.fetch(own, key == keys.begin)
                                      : Fetch(problem_, tma_, task.item, own);
    const auto load_keys = [&] {
      if (is_first()) load<0>(shared_.keys, problem_.cache.a, fetch, task.kv_head, fills, fetches);
    };
    constexpr bool kValuesFirst = Config::kFp8Products && !Config::kLooksUp;
    if constexpr (!kValuesFirst) load_keys();
    if (is_last())
      load<1>(shared_.values, problem_.cache.b, kPlain ? before : fetch, task.kv_head, fills, fetches);
    if constexpr (kValuesFirst) load_keys();  // which are needed after the values just filled
    __syncwarp();
    if (fills) ++filled_;
    if (fetches) ++fetched_;
  }

  template <int kPlane, class Ring>
  __device__ void load(Ring& ring, const Plane& plane, const Fetch& fetch, int kv_head, bool fills,
                       bool fetches) {
    using Layout = typename Ring::FetchedLayout;
    constexpr int kStages = Ring::kCodeStages;
    PrefillBarriers& barriers = shared_.barriers[kPlane];
    if constexpr (kStages > 0) {
      if (fills) {
        barriers.empty[filled_ % 2].wait(filled_ / 2 % 2 ^ 1);
        barriers.codes_full[filled_ % kStages][warp_].wait(filled_ / kStages % 2);
        ring.fill(filled_, warp_);
        ptx::fence_proxy_async();
        __syncwarp();
        if (ptx::elect_one()) barriers.full[filled_ % 2].arrive();
      }
      if (!fetches) return;
      const unsigned stage = fetched_ % kStages;
      ptx::Barrier& done = barriers.codes_full[stage][warp_];
      if constexpr (Ring::kScaleBytes > 0) {
        fetch.template scales<Ring::kScaleBytes>(ptx::shared_address(ring.scales[stage][warp_]), plane.scales,
                                                 kv_head);
      }
      fetch.template rows<Layout>(ptx::shared_address(ring.codes[stage][warp_]), plane.codes, kPlane, kv_head,
                                  done);
      fetch.template commit<Layout>(done, 1, Ring::kScaleBytes > 0);
    } else if (kPlane == 0 ? fetches : fills) {
      const unsigned tile = kPlane == 0 ? fetched_ : filled_;
      barriers.empty[tile % 2].wait(tile / 2 % 2 ^ 1);
      ptx::Barrier& done = barriers.full[tile % 2];
      const uint32_t to = ptx::shared_address(ring.tiles[tile % 2]) + kWarpKeys * warp_ * Layout::kSpan;
      fetch.template rows<Layout>(to, plane.codes, kPlane, kv_head, done);
      fetch.template commit<Layout>(done, 1);
    }
  }

  const Problem& problem_;
  const WorkList& work_;
  const common::TensorMaps& tma_;
  typename Config::Shared& shared_;
  int warp_;
  int producer_;
  unsigned fetched_ = 0;  // tiles, counted across tasks
  unsigned filled_ = 0;
};

}  // namespace latens::sm90
