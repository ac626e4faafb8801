// The entries kernel's two lone warps. One turns slots into addresses, and the other brings the queries.
#pragma once

#include "cuda/ptx/load_store.cuh"
#include "cuda/sm90/attention/entries/stage.cuh"

namespace latens::sm90::entries {

// As long as any record's row.
alignas(16) static __device__ std::byte zeros[kEntryDim + 64];

// A tile with no key is left out, as engines pad their lists. Only the next tile tells whether one ends its
// item, so each is held back until then.
class Lister {
  static constexpr int kBatch = 4;  // tiles whose slots are read at once

 public:
  __device__ Lister(const EntryAttention& problem, const Work& work, Shared& shared)
      : problem_(problem), work_(work), shared_(shared) {}

  __device__ void run() {
    const int step = work_.splits.value;
    for (int index = static_cast<int>(blockIdx.x); index < work_.items;
         index += static_cast<int>(gridDim.x)) {
      const Item item = work_.at(index);
      bool holds = false;
      for (int tile = item.split; tile < work_.tiles;) {
        int2 slots[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) slots[i] = slots_of(item.token, tile + i * step);
#pragma unroll 1
        for (int i = 0; i < kBatch; ++i, tile += step) {
          const int list = tile < work_.first_tiles ? 0 : 1;
          const auto capacity = static_cast<unsigned>(problem_.lists[list].capacity());
          const auto low = __ballot_sync(~0U, static_cast<unsigned>(slots[0].x) < capacity);
          const auto high = __ballot_sync(~0U, static_cast<unsigned>(slots[0].y) < capacity);
          if ((low | high) != 0) {
            if (holds) publish(false);
            write(list, slots[0], uint64_t{high} << 32 | low);
            holds = true;
          }
#pragma unroll
          for (int j = 1; j < kBatch; ++j) slots[j - 1] = slots[j];
        }
      }
      if (!holds) write(0, {}, 0);
      publish(true);
    }
  }

 private:
  // Of keys `lane` and `lane + 32`.
  [[nodiscard]] __device__ int2 slots_of(int token, int tile) const {
    const bool is_first = tile < work_.first_tiles;
    const SlotList& list = problem_.lists[is_first ? 0 : 1];
    const int column = (is_first ? tile : tile - work_.first_tiles) * kTileKeys + ptx::fresh_lane();
    const auto* slots = reinterpret_cast<const int*>(list.slots.at(token, 0));
    return {column < list.k ? slots[column] : -1, column + 32 < list.k ? slots[column + 32] : -1};
  }

  __device__ void write(int index, int2 slots, uint64_t present) {
    const SlotList& list = problem_.lists[index];
    const Plane& plane = list.cache.a;
    TileList& tile = shared_.lists[published_ % kLists];
    shared_.summed.wait(published_ - kLists);
#pragma unroll 1
    for (int key = ptx::fresh_lane(); key < kTileKeys; key += 32) {
      Source source{zeros, zeros};
      if ((present >> key & 1) != 0) {
        const auto [page, offset] = list.page_size.divide(key < 32 ? slots.x : slots.y);
        source = {plane.codes.at(page, offset, 0), plane.scales.at(page, offset, 0)};
      }
      tile.sources[key] = source;
    }
    if (ptx::fresh_lane() == 0) {
      tile.present = present;
      tile.list = index;
    }
  }

  __device__ void publish(bool ends_item) {
    if (ptx::fresh_lane() == 0) shared_.lists[published_ % kLists].ends_item = int{ends_item};
    shared_.listed.arrive(published_++);
  }

  const EntryAttention& problem_;
  const Work& work_;
  Shared& shared_;
  unsigned published_ = 0;
};

// One lane's job. An item's slots come to L2 while the item before it runs.
__device__ inline void load_queries(const EntryAttention& problem, const Work& work, const void* map,
                                    Shared& shared) {
  const auto box_of = [](const Item& item) { return ptx::Box{0, item.first_head, 0, item.token}; };
  const int blocks = static_cast<int>(gridDim.x);
  uint32_t phase = 0;
  for (int index = static_cast<int>(blockIdx.x); index < work.items; index += blocks, phase ^= 1) {
    shared.queries_empty.wait(phase ^ 1);
    shared.queries_full.arrive_expecting(Layout::kBytes);
    ptx::tma_load(shared.queries.address(), map, box_of(work.at(index)), shared.queries_full,
                  ptx::Eviction::kFirst);
    if (index >= work.items - blocks) return;
    shared.queries_full.wait(phase);
    const Item next = work.at(index + blocks);
    for (const SlotList& list : problem.lists)
      ptx::tma_prefetch_1d(list.slots.at(next.token, 0), list.k * int{sizeof(int)});
  }
}

}  // namespace latens::sm90::entries
