// How a warp of the entries kernel reads a token's lists of slots, a tile at a time.
#pragma once

#include "cuda/sm90/attention/entries/stage.cuh"

namespace latens::sm90::entries {

struct TileSlots {
  int tile;  // among both lists'. Past the last, it has no keys
  int low;   // the slot of key `lane`
  int high;  // and of key `lane + 32`
};

class SlotReader {
 public:
  __device__ SlotReader(const EntryAttention& problem, const Work& work) : problem_(problem), work_(work) {}

  [[nodiscard]] __device__ int list_of(int tile) const {
    return tile >= work_.first_tiles && tile < work_.tiles ? 1 : 0;
  }

  [[nodiscard]] __device__ TileSlots read(int token, int tile) const {
    const int index = list_of(tile);
    const SlotList& list = problem_.lists[index];
    const int column = (tile - index * work_.first_tiles) * kTileKeys + ptx::fresh_lane();
    const auto* slots = reinterpret_cast<const int*>(list.slots.at(token, 0));
    return {tile, column < list.k ? slots[column] : -1, column + 32 < list.k ? slots[column + 32] : -1};
  }

  [[nodiscard]] __device__ TileSlots first_of(int index) const {
    if (index >= work_.items) return {};
    const Item item = work_.at(index);
    return read(item.token, item.split);
  }

  // A bit for each key.
  [[nodiscard]] __device__ uint64_t present(const TileSlots& slots) const {
    const auto capacity = static_cast<unsigned>(problem_.lists[list_of(slots.tile)].capacity());
    return uint64_t{__ballot_sync(~0U, static_cast<unsigned>(slots.high) < capacity)} << 32 |
           __ballot_sync(~0U, static_cast<unsigned>(slots.low) < capacity);
  }

  // The item's next tile that has a key, from this one on. Engines pad their lists, so many may have none.
  [[nodiscard]] __device__ TileSlots first_with_keys(int token, TileSlots slots) const {
    constexpr int kBatch = 6;
    while (slots.tile < work_.tiles && present(slots) == 0) [[unlikely]] {
      TileSlots batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = read(token, slots.tile + (i + 1) * work_.splits.value);
      slots = batch[kBatch - 1];
#pragma unroll
      for (int i = kBatch - 2; i >= 0; --i) {
        if (present(batch[i]) != 0) slots = batch[i];
      }
    }
    return slots;
  }

 private:
  const EntryAttention& problem_;
  const Work& work_;
};

}  // namespace latens::sm90::entries
