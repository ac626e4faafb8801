// The work list: which query rows meet which keys, and who does it.
//
// A request's rows, for one KV head, are numbered token * group + head within the group. A unit is up to
// `unit_rows` of them with all the keys that they see. An item is a unit, or a split of its keys. A team
// runs a share of the items in order; its members take one KV head and one row tile each, so they read the
// same pages at the same time.
#pragma once

#include <algorithm>
#include <climits>

#include "core/common.h"

namespace latens {

inline constexpr int kNoSlot = -1;

struct alignas(16) Item {
  int request;
  int first_token;     // the request's first token in q
  int first_position;  // the last key that this token may see
  int slot;            // where a split's partial result goes, or kNoSlot
  int row_begin;
  int row_end;
  int key_begin;  // a multiple of `tile_keys`
  int key_end;    // equals key_begin where the rows see nothing; they are still written

  // One past the last key that the request's query `token` sees here. It may lie before key_begin.
  [[nodiscard]] LATENS_HD int visible_end(int token) const {
    return std::min(key_end, first_position + token + 1);
  }

  // The same rule from a key's side: the first row that sees it.
  [[nodiscard]] LATENS_HD int first_row_seeing(int key, int group) const {
    return key < key_end ? std::max(0, key - first_position) * group : INT_MAX;
  }
};

// What the merge needs to know of a slot: its unit's splits lie in `count` slots from `first_slot`.
struct Part {
  int first_token;
  int row_begin;
  int row_end;
  int first_slot;
  int count;
};

// How a kernel wants its work cut.
struct Geometry {
  int tile_rows = 0;
  int row_tiles = 1;
  int tile_keys = 0;
  int teams = 0;
  int item_cost = 0;  // of starting and finishing an item, in key tiles
  // Where an SM runs several teams at once, a step takes as many of these layers as get `least_share` tiles a
  // team.
  int layers = 1;
  int least_share = 1;

  [[nodiscard]] LATENS_HD int unit_rows() const { return tile_rows * row_tiles; }
};

struct WorkList {
  Geometry geometry;
  int max_slots = 0;
  int* shares = nullptr;  // [teams + 1]: team t runs items shares[t] to shares[t + 1]
  Item* items = nullptr;
  int* num_slots = nullptr;
  Part* parts = nullptr;         // [slots]
  float* partial_out = nullptr;  // [slots, unit_rows, kv_heads, value dim], normalized
  float* partial_lse = nullptr;  // [slots, unit_rows, kv_heads], in natural log
};

}  // namespace latens
