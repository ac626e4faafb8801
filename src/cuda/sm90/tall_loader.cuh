// The tall kernel's shared memory, and the warpgroups that claim its tasks and fill it.
#pragma once

#include "cuda/sm90/table.h"
#include "cuda/tile/fetch.cuh"
#include "cuda/tile/rows.cuh"

namespace latens::sm90 {

inline constexpr int kTallRows = 128;

// Two stages of keys or of values, as 16-bit rows, and the codes from which they are expanded.
template <Format kFormat, int kDim, int kKeys>
struct TallRing {
  static constexpr bool kQuantized = !tile::is_16_bit(kFormat);
  static constexpr int kWarpKeys = kKeys / 4;  // that each loading warp brings
  static constexpr int kScaleBytes = kFormat == Format::kNVFP4 ? kDim / 16 : 0;
  using Layout = tile::Swizzled<2 * kDim, kKeys>;
  using CodeLayout = tile::Swizzled<tile::code_bytes(kFormat, kDim), kWarpKeys>;

  alignas(1024) std::byte tiles[2][Layout::kBytes];
  std::byte codes[4][kQuantized ? CodeLayout::kBytes : 16];
  uint8_t scales[4][larger(16, 32 * kScaleBytes)];
};

inline constexpr int kNoTask = -1;

struct TallTask {
  Item item;      // whose `row_end` is this call's
  KeyRange keys;  // from the first tile that some row sees
  int kv_head;    // or kNoTask
};

struct TallBarriers {
  ptx::Barrier full[2];
  ptx::Barrier empty[2];
  ptx::Barrier codes_full[4];
};

template <Format kFormat_, int kDim_>
struct Tall {
  static constexpr Format kFormat = kFormat_;
  static constexpr int kDim = kDim_;
  static constexpr int kValueDim = value_dim_for(kDim);
  // A 256-wide output leaves registers for only half the keys.
  static constexpr int kKeys = kValueDim == 256 ? 64 : 128;
  // One warpgroup cannot expand both keys and values in time, and a second takes the queries' registers.
  // ptxas refuses a 256-wide wgmma in a block of four.
  static constexpr int kLoaders = tile::is_16_bit(kFormat) || kValueDim == 256 ? 1 : 2;
  static constexpr bool kHoldsQueries = kDim <= 128 && kLoaders == 1;
  static constexpr int kThreads = (2 + kLoaders) * ptx::kWarpgroup;
  static constexpr int kWorkerRegisters = tile::is_16_bit(kFormat) ? 232 : kLoaders == 1 ? 216 : 208;
  static constexpr int kLoaderRegisters = kLoaders == 1 ? 504 - 2 * kWorkerRegisters : 48;
  using QueryLayout = tile::Swizzled<2 * kDim, kTallRows>;
  using Keys = TallRing<kFormat, kDim, kKeys>;
  using Values = TallRing<kFormat, kValueDim, kKeys>;

  struct Shared {
    Keys keys;
    Values values;
    alignas(1024) std::byte queries[QueryLayout::kBytes];
    TallBarriers barriers[2];  // by plane
    ptx::Barrier queries_full;
    ptx::Barrier queries_empty;
    TallTask tasks[2];  // each comes with its queries
    int ticket[2];
  };
};

template <class Config>
class TallLoader {
  static constexpr Format kFormat = Config::kFormat;
  static constexpr int kWarpKeys = Config::Keys::kWarpKeys;
  using Fetch = tile::Fetch<kWarpKeys>;

 public:
  __device__ TallLoader(const Problem& problem, const tile::Source& source, typename Config::Shared& shared,
                        int warp)
      : problem_(problem), source_(source), shared_(shared), warp_(warp % 4), loader_(warp / 4) {}

  __device__ void run(const WorkList& work) {
    bool more = start_task(work, static_cast<int>(blockIdx.x), 0);
    for (uint32_t count = 0; more; ++count) {
      const TallTask& task = shared_.tasks[count % 2];
      const KeyRange& keys = task.keys;
      // There is one claim for each ticket, so the counter wraps to zero for the next call.
      unsigned claim = 0;
      if (warp_ + loader_ + lane() == 0)
        claim = atomicInc(reinterpret_cast<unsigned*>(work.counters), tickets(work) - 1);
      // Codes are fetched a tile ahead of their expansion.
      constexpr int kLead = Config::Keys::kQuantized ? kKeys : 0;
      const int end = keys.begin < keys.end ? round_up(keys.end, +kKeys) + kLead : 0;
      // The next task starts loading once its place is free and both stages are full.
      const int turn = Config::kHoldsQueries ? smaller(end, keys.begin + 2 * kKeys + kLead) : end;
      for (int key = keys.begin;; key += kKeys) {
        if (key == turn) {
          if (warp_ + loader_ + lane() == 0) shared_.ticket[count % 2] = static_cast<int>(gridDim.x + claim);
          ptx::warpgroup_sync(kBarrier, Config::kLoaders);
          more = start_task(work, ptx::uniform(shared_.ticket[count % 2]), count + 1);
        }
        if (key == end) break;
        const Fetch fetch(problem_, source_, task.item, key + kWarpKeys * warp_);
        const bool fills = key >= keys.begin + kLead;
        if (loader_ == 0) load<0>(shared_.keys, problem_.cache.a, fetch, task.kv_head, fills, key < keys.end);
        if (loader_ == Config::kLoaders - 1)
          load<1>(shared_.values, problem_.cache.b, fetch, task.kv_head, fills, key < keys.end);
        if (fills) ++tile_;
      }
    }
  }

 private:
  static constexpr int kBarrier = 1;
  static constexpr int kKeys = Config::kKeys;

  __device__ static int lane() { return ptx::fresh_lane(); }

  [[nodiscard]] __device__ int tickets(const WorkList& work) const {
    return work.shares[work.geometry.teams] * problem_.cache.heads;
  }

  // Tickets run through one KV head at a time, so that its keys stay in L2 and decodes alternate with
  // prefills, and through the items backwards, so that a causal request's longest come first. Returns whether
  // there is a task.
  __device__ bool start_task(const WorkList& work, int ticket, uint32_t count) {
    const int items = work.shares[work.geometry.teams];
    const bool exists = ptx::uniform(ticket < tickets(work));
    TallTask task{};
    if (exists) {
      task.item = work.items[items - 1 - ticket % items];
      task.item.row_end = problem_.row_end(task.item);
      task.kv_head = ticket / items;
      const int begin = problem_.visible(task.item, task.item.row_begin).begin;
      const int end = problem_.visible(task.item, larger(task.item.row_begin, task.item.row_end - 1)).end;
      if (task.item.row_begin < task.item.row_end && begin < end) task.keys = {begin / kKeys * kKeys, end};
    } else {
      task.kv_head = kNoTask;
    }
    shared_.queries_empty.wait(count % 2 ^ 1);
    if (lane() == 0) shared_.tasks[count % 2] = task;  // by every warp, for its own use too
    __syncwarp();
    if (exists && loader_ == 0) load_queries(shared_.tasks[count % 2]);
    shared_.queries_full.hold_for_copies();
    __syncwarp();
    if (lane() == 0) shared_.queries_full.arrive();
    return exists;
  }

  // Spare rows repeat the last, so that they move no reference.
  __device__ void load_queries(const TallTask& task) {
    using Layout = typename Config::QueryLayout;
    const Item& item = task.item;
    if (ptx::uniform(item.row_begin + warp_ / 2 * 64 >= item.row_end)) return;
    const int me = lane();
    const QueryRow query =
        problem_.query_row(item, task.kv_head, smaller(item.row_begin + 32 * warp_ + me, item.row_end - 1));
    const auto mine = reinterpret_cast<uintptr_t>(problem_.q.at(query.token, query.head));
    const auto copy_rows = [&](auto copy) {
#pragma unroll 1
      for (int i = 0; i < 32; i += 4) {
        const auto* from =
            reinterpret_cast<const std::byte*>(__shfl_sync(~0U, mine, i + me / 8)) + me % 8 * 16;
        const uint32_t to = Layout::at(32 * warp_ + i + me / 8, me % 8 * 16);
#pragma unroll
        for (int byte = 0; byte < Layout::kRowBytes; byte += 128)
          copy(shared_.queries + Layout::moved(to, 0, byte), from + byte);
      }
    };
    if (__all_sync(~0U, mine % 16 == 0)) {
      copy_rows([](std::byte* to, const std::byte* from) {
        ptx::copy_async_or_zero<16>(ptx::shared_address(to), from, true);
      });
    } else {
      copy_rows([](std::byte* to, const std::byte* from) { tile::copy_eight(to, from, true); });
    }
  }

  template <int kPlane, class Ring>
  __device__ void load(Ring& ring, const Plane& plane, const Fetch& fetch, int kv_head, bool fills,
                       bool fetches) {
    TallBarriers& barriers = shared_.barriers[kPlane];
    ptx::Barrier& full = barriers.full[tile_ % 2];
    if (fills) barriers.empty[tile_ % 2].wait(tile_ / 2 % 2 ^ 1);
    if constexpr (Ring::kQuantized) {
      ptx::Barrier& codes_full = barriers.codes_full[warp_];
      if (fills) {
        codes_full.wait(tile_ % 2);
        expand<kPlane == 1>(ring);
        ptx::fence_for_async();
        __syncwarp();
        if (lane() == 0) full.arrive();
      }
      if (!fetches) return;
      if constexpr (Ring::kScaleBytes > 0) {
        fetch.template scales<Ring::kScaleBytes>(ptx::shared_address(ring.scales[warp_]), plane.scales,
                                                 kv_head);
      }
      fetch.template rows<typename Ring::CodeLayout>(ptx::shared_address(ring.codes[warp_]), plane.codes,
                                                     kPlane, kv_head, codes_full);
      fetch.template commit<typename Ring::CodeLayout>(codes_full, 1, Ring::kScaleBytes > 0);
    } else {
      const uint32_t to =
          ptx::shared_address(ring.tiles[tile_ % 2]) + kWarpKeys * warp_ * Ring::Layout::kSpan;
      fetch.template rows<typename Ring::Layout>(to, plane.codes, kPlane, kv_head, full);
      fetch.template commit<typename Ring::Layout>(full, 1);
    }
  }

  // A lane takes a key, or half of one, 32 channels at a time. Keys keep their octets, which the queries then
  // match in place. Values are spread as in the wide kernel, so that a thread's outputs are runs of eight.
  template <bool kSpread, class Ring>
  __device__ void expand(Ring& ring) const {
    using Layout = typename Ring::Layout;
    constexpr int kPairs = tile::pairs_per_word(kFormat);
    constexpr int kChannels = Layout::kRowBytes / 2 * kWarpKeys / 32;
    const int me = lane();
    const int key = me % kWarpKeys;
    const int first = me / kWarpKeys * kChannels;
    const uint32_t from = Ring::CodeLayout::at(key, tile::code_bytes(kFormat, first));
    const uint32_t to = Layout::at(kWarpKeys * warp_ + key, 2 * first);
    alignas(16) uint32_t words[kChannels / 32][4][4 / kPairs];
    alignas(8) uint32_t scales[kChannels / 64] = {};
    if constexpr (Ring::kScaleBytes > 0) {
      memcpy(
          scales,
          __builtin_assume_aligned(ring.scales[warp_] + key * Ring::kScaleBytes + first / 16, sizeof(scales)),
          sizeof(scales));
    }
    const auto read = [&](int group) {
#pragma unroll
      for (int i = 0; i < 4 / kPairs; ++i) {
        const uint32_t at = Ring::CodeLayout::moved(from, 0, tile::code_bytes(kFormat, 32 * group) + 16 * i);
        reinterpret_cast<uint4*>(words[group])[i] = *reinterpret_cast<const uint4*>(ring.codes[warp_] + at);
      }
    };
    read(0);
#pragma unroll
    for (int group = 0; group < kChannels / 32; ++group) {
      if (group + 1 < kChannels / 32) read(group + 1);
      const auto pair = [&](int octet, int j) {
        const __half2 scale = tile::both(tile::e4m3_pair(scales[group / 2], group % 2), octet / 2);
        return tile::expand<kFormat>(words[group][octet][j / kPairs], j % kPairs, scale);
      };
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        *reinterpret_cast<uint4*>(ring.tiles[tile_ % 2] + Layout::moved(to, 0, 64 * group + 16 * i)) =
            kSpread ? uint4{pair(0, i), pair(1, i), pair(2, i), pair(3, i)}
                    : uint4{pair(i, 0), pair(i, 1), pair(i, 2), pair(i, 3)};
      }
    }
  }

  const Problem& problem_;
  const tile::Source& source_;
  typename Config::Shared& shared_;
  int warp_;
  int loader_;
  unsigned tile_ = 0;  // counted across tasks
};

}  // namespace latens::sm90
