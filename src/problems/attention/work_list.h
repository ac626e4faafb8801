// The work list: which query rows meet which keys, and who does it.
//
// A request's rows, for one KV head, are numbered token * group + head within the group. A unit is up to
// `unit_rows` of them with all the keys that they see. An item is a unit, or a split of its keys (split-KV).
// A team runs a share of the items in order; its members take one KV head and one row tile each, so they read
// the same pages at the same time.
//
// Requests that begin alike leave those keys to a second list, in which each group of them is one request.
// Its results join theirs as further splits.
#pragma once

#include "core/common.h"

namespace latens {

inline constexpr int kWhole = -1;

// A float32 sum of more keys than this drifts, and most of all in a tensor core, which truncates. So a kernel
// flushes its sums to memory after each such stretch, and starts again from zero.
inline constexpr int kStretchKeys = 16384;
// It may flush sooner, but never in an item of so few keys.
inline constexpr int kUnflushedKeys = 2048;

// A plan cannot know whether a call will bring a tree mask, so each unit of a request that is short enough
// for one has all of the request's keys. Problem::visible tells which of them a call needs.
struct alignas(16) Item {
  uint32_t request : 31;
  uint32_t leads : 1;  // whether it is its unit's first split, and no padding
  int first_token;     // the request's first token in q
  int first_position;  // of that token; negative where there are more queries than keys
  int partial;         // a split's first row of partial results, or kWhole; in a group, the split's number
  int row_begin;
  int row_end;
  int key_begin;  // a multiple of `tile_keys`
  int key_end;    // equals key_begin where the rows see nothing; they are still written
};

// A token of a group.
struct Gathered {
  int token;    // in q
  int partial;  // its first row of partial results
  int stride;   // from one split's rows to the next
};

// A split unit, as the merge sees it. Its work is shared among `slices`, each with a copy of this record.
struct Part {
  int first_token;
  int row_begin;
  int row_end;
  int partial;  // the splits' rows follow each other from here
  int splits;
  int first_slice;
  int slices;
};

// How a kernel wants its work cut.
struct Tiling {
  int tile_rows = 0;
  int row_tiles = 1;
  int tile_keys = 0;
  int teams = 0;
  int item_cost = 0;  // of starting and finishing an item, in key tiles
  // Where an SM runs several teams at once, a step uses as many of them as still get `least_share` tiles
  // each.
  int teams_per_sm = 1;
  int least_share = 1;
  // Teams claim items from a queue as they come free, from the last to the first. The items of share 0 come
  // after every KV head's other items.
  bool queued = false;
  int64_t flush_floats = 0;  // of all the kernel's threads

  [[nodiscard]] LATENS_HD int unit_rows() const { return tile_rows * row_tiles; }
};

struct WorkList {
  Tiling tiling;
  int max_slices = 0;
  int* shares = nullptr;  // [teams + 1]: team t runs items shares[t] to shares[t + 1]
  Item* items = nullptr;
  int* num_slices = nullptr;
  Part* parts = nullptr;         // [slices]
  float* partial_out = nullptr;  // [rows, kv_heads, value dim], normalized
  float* partial_lse = nullptr;  // [rows, kv_heads], in natural log
  unsigned* counter = nullptr;   // a queued kernel's own; the planner zeroes it
  float* flushed = nullptr;      // [flush_floats], where an item may be long enough
};

}  // namespace latens
