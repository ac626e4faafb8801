// Keeps long sums short. A thread flushes its rows and their sums to memory, and starts afresh with
// running maxes of their own. Each flush joins the one before in float32, and all come back before the item's
// last tile.
#pragma once

#include "cuda/common/attention/softmax.cuh"

namespace latens::common {

// When to do so, in one register. Keys are tiles' first, and so multiples of 16.
class FlushClock {
 public:
  __device__ explicit FlushClock(int first_key = 0) : mark_(first_key + kStretchKeys - 16) {}

  [[nodiscard]] __device__ bool is_due(int key) const { return key > mark_; }
  [[nodiscard]] __device__ bool has_flushed() const { return (mark_ & kFlushed) != 0; }

  // Makes the next tile due, so that keys after a sink get a running max of their own. Scores that are spread
  // that widely throughout would ask at every tile, so it works only a few times.
  __device__ void flush_early(int key, int end) {
    if (end - key > kUnflushedKeys && (mark_ & 4 * kEarly) == 0) mark_ = key + (mark_ & 15) + kEarly;
  }

  // After a flush. The last tile is the first from `last` on.
  __device__ void reschedule(int key, int last) {
    mark_ = ((min(key + kStretchKeys, last) - 1) & ~15) | (mark_ & 15) | kFlushed;
  }

 private:
  static constexpr int kFlushed = 1;
  static constexpr int kEarly = 2;  // a count

  int mark_;  // 16 before the key that is due, plus those
};

// A thread's floats of WorkList::flushed.
template <int kWarps, int kFloats>
class FlushScratch {
 public:
  static constexpr int64_t kBlockFloats = int64_t{32} * kWarps * kFloats;

  __device__ FlushScratch(const WorkList& work, int warp)
      : own_(work.flushed + (blockIdx.y * gridDim.x + blockIdx.x) * kBlockFloats + warp * 32 * kFloats +
             ptx::fresh_lane()) {}

  __device__ float& operator[](int i) const { return own_[32 * i]; }

  [[nodiscard]] __device__ FlushScratch from(int first) const {
    FlushScratch rest = *this;
    rest.own_ += 32 * first;
    return rest;
  }

 private:
  float* own_;
};

inline constexpr int kRowFloats = 3;

// Joins the flushed row at `at` to this one, and flushes the whole unless the tile is the last. Returns the
// factors of the thread's own sums and of the flushed ones.
template <class Room, class Row>
__device__ __forceinline__ float2 flush_row(const Room& room, int at, bool has_flushed, bool is_last,
                                            Row& row) {
  float2 factors{1, 0};
  if (has_flushed) factors = row.absorb({room[at], room[at + 1], Row::kRounded ? room[at + 2] : 0});
  if (is_last) return factors;
  room[at] = row.running_max;
  room[at + 1] = row.total;
  if constexpr (Row::kRounded) room[at + 2] = row.exact_total;
  row = {};
  return factors;
}

// The same for the first floats of the room. `factors(i)` are those of sum i.
template <class Room, int kSums, class Factors>
__device__ __forceinline__ void flush_sums(const Room& room, bool has_flushed, bool is_last,
                                           float (&sums)[kSums], Factors factors) {
  if (has_flushed) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = fmaf(sums[i], factors(i).x, room[i] * factors(i).y);
  }
  if (is_last) return;
#pragma unroll
  for (int i = 0; i < kSums; ++i) {
    room[i] = sums[i];
    sums[i] = 0;
  }
}

// Both, for a tile that is due. Sum i belongs to row `row_of(i)`.
template <class Room, class Row, int kRows, int kSums, class RowOf>
__device__ __forceinline__ void flush(const Room& room, FlushClock& clock, int key, int last,
                                      Row (&rows)[kRows], float (&sums)[kSums], RowOf row_of) {
  float2 factors[kRows];
#pragma unroll
  for (int i = 0; i < kRows; ++i)
    factors[i] = flush_row(room, kSums + kRowFloats * i, clock.has_flushed(), key >= last, rows[i]);
  flush_sums(room, clock.has_flushed(), key >= last, sums, [&](int i) { return factors[row_of(i)]; });
  clock.reschedule(key, last);
}

// A flush in two steps, for where the sums are not yet at hand. This is the first. `room` holds the flushed
// row, and then pairs of factors for the second step, of which this flush writes number `pair`. A negative
// factor says that nothing had been flushed.
template <class Room, class Row>
__device__ __forceinline__ void flush_row_ahead(const Room& room, int pair, bool has_flushed, bool is_last,
                                                Row& row) {
  const float2 factors = flush_row(room, 0, has_flushed, is_last, row);
  room[kRowFloats + 2 * pair] = factors.x;
  room[kRowFloats + 2 * pair + 1] = has_flushed ? factors.y : -1;
}

// For the two rows of wgmma's accumulators, whose rooms `room_of_row` gives.
template <class Room, int kSums, class RoomOfRow>
__device__ __forceinline__ void flush_sums_behind(const Room& room, int pair, bool is_last,
                                                  float (&sums)[kSums], RoomOfRow room_of_row) {
  float2 factors[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const Room left = room_of_row(i).from(kRowFloats + 2 * pair);
    factors[i] = {left[0], left[1]};
  }
  flush_sums(room, !__any_sync(~0U, factors[0].y < 0), is_last, sums,
             [&](int i) { return factors[i / 2 % 2]; });
}

}  // namespace latens::common
