// How a warp of the entries kernel reads a token's lists of slots, a tile at a time.
#pragma once

#include "cuda/sm90/attention/entries/stage.cuh"

namespace latens::sm90::entries {

struct TilePlace {
  int item;
  int tile;  // among both lists'
};

struct TileSlots {
  TilePlace place;
  int low;   // the slot of key `lane`
  int high;  // and of key `lane + 32`
};

// Walks a block's items, tile by tile.
class SlotReader {
 public:
  __device__ SlotReader(const EntryAttention& problem, const Work& work) : problem_(problem), work_(work) {}

  [[nodiscard]] __device__ int list_of(int tile) const {
    return tile >= work_.first_tiles && tile < work_.tiles ? 1 : 0;
  }

  [[nodiscard]] __device__ bool starts_item(TilePlace place) const { return place.tile < work_.splits.value; }

  [[nodiscard]] __device__ TileSlots first_of(int item) const { return read({item, work_.at(item).split}); }

  [[nodiscard]] __device__ TileSlots after(TilePlace place) const {
    const int tile = place.tile + work_.splits.value;
    const int item = place.item + (tile < work_.tiles ? 0 : static_cast<int>(gridDim.x));
    if (item >= work_.items) return {{work_.items, 0}, -1, -1};
    return read({item, tile < work_.tiles ? tile : work_.at(item).split});
  }

  // A bit for each key.
  [[nodiscard]] __device__ uint64_t present(const TileSlots& slots) const {
    const auto capacity = static_cast<unsigned>(problem_.lists[list_of(slots.place.tile)].capacity());
    return uint64_t{__ballot_sync(~0U, static_cast<unsigned>(slots.high) < capacity)} << 32 |
           __ballot_sync(~0U, static_cast<unsigned>(slots.low) < capacity);
  }

  // Engines pad their lists, so many tiles may have no key. An item keeps its first, to have a result.
  [[nodiscard]] __device__ bool is_skipped(const TileSlots& slots) const {
    return !starts_item(slots.place) && present(slots) == 0;
  }

  // The next tile that is not, from one that is.
  [[nodiscard]] __device__ TileSlots skip(TileSlots slots) const {
    constexpr int kBatch = 6;
    do {
      TileSlots batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        batch[i] = read({slots.place.item, slots.place.tile + (i + 1) * work_.splits.value});
      slots = batch[kBatch - 1];
#pragma unroll
      for (int i = kBatch - 2; i >= 0; --i) {
        if (present(batch[i]) != 0) slots = batch[i];
      }
    } while (slots.place.tile < work_.tiles && present(slots) == 0);
    return slots.place.tile < work_.tiles ? slots : after(slots.place);
  }

 private:
  // Past the last tile, it has no keys.
  [[nodiscard]] __device__ TileSlots read(TilePlace place) const {
    const int index = list_of(place.tile);
    const SlotList& list = problem_.lists[index];
    const int column = (place.tile - index * work_.first_tiles) * kTileKeys + ptx::fresh_lane();
    const auto* slots = reinterpret_cast<const int*>(list.slots.at(work_.at(place.item).token, 0));
    return {place, column < list.k ? slots[column] : -1, column + 32 < list.k ? slots[column + 32] : -1};
  }

  const EntryAttention& problem_;
  const Work& work_;
};

}  // namespace latens::sm90::entries
