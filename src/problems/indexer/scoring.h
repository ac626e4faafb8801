// One slice of an indexer's queries, as every backend receives it, and how its work is shared out.
//
// A task is a tile of a request's rows, one KV head and a stretch of keys. No score depends on two tasks, so
// nothing is merged. The plan is only the stretch's length and each request's first task.
#pragma once

#include "formats/numbers.h"
#include "problems/attention/problem.h"
#include "problems/kernel_table.h"

namespace latens {

// How a kernel wants its tasks cut.
struct ScoringTiling {
  int token_rows = 0;  // a token's rows for one KV head: the group, and any padding
  int tile_rows = 0;   // a multiple of `token_rows` where heads are summed
  int grain = 0;       // of a stretch; a multiple of the block size
  int least_keys = 0;  // in a stretch
  int tasks = 0;       // to aim for; each row tile may add one
};

struct ScoringTask {
  Item item;  // its `first_token` is the request's first in this slice
  int kv_head;
};

// `by_group` divides by `tiling.token_rows`. `out` and `lengths` begin at the slice's first token.
struct Scoring : Problem {
  Rows weights;      // [tokens, heads] for token scores; none for block scores
  Divisor block{1};  // keys in a column of `out`
  bool sums_heads = false;
  int columns = 0;
  int max_keys = 0;
  const int* kv_lens = nullptr;
  const int* query_starts = nullptr;  // null: each request has `tokens_per_request`
  int tokens_per_request = 0;
  int requests = 0;
  int slice_begin = 0;
  int slice_end = 0;
  ScoringTiling tiling;

  // The plan.
  int* lengths = nullptr;          // for each token, the columns that it sees. Tasks write only those.
  int* stretch = nullptr;          // one value
  int64_t* first_tasks = nullptr;  // [requests + 1]

  [[nodiscard]] LATENS_HD int slice_tokens() const { return slice_end - slice_begin; }
  [[nodiscard]] LATENS_HD int out_heads() const { return sums_heads ? 1 : group * cache.heads; }

  // No lengths can give the slice more row tiles than this, counting each KV head's.
  [[nodiscard]] int64_t max_tiles() const {
    const int64_t reached = std::min(requests, slice_tokens());
    const int64_t rows = int64_t{slice_tokens()} * tiling.token_rows;
    return (rows + reached * (tiling.tile_rows - 1)) / tiling.tile_rows * cache.heads;
  }

  // Enough blocks for every task to have its own.
  [[nodiscard]] int64_t max_tasks() const {
    return std::min(max_tiles() + tiling.tasks, max_tiles() * ceil_div(max_keys, tiling.least_keys));
  }

  // The request's rows in this slice, with all the keys that they see. Wrong lengths are clamped.
  [[nodiscard]] LATENS_HD Item whole(int request) const {
    const int begin = start_of(request);
    const int end = larger(start_of(request + 1), begin);
    const int first = larger(begin, slice_begin);
    const int count = larger(smaller(end, slice_end) - first, 0);
    Item item{};
    item.request = request;
    item.first_token = first;
    item.first_position = smaller(larger(kv_lens[request], 0), max_keys) - (end - first);
    item.row_end = count * tiling.token_rows;
    item.key_end = count > 0 ? larger(item.first_position + count, 0) : 0;
    return item;
  }

  // Planning: the sum of every request's `cost` gives the stretch, and that gives their `task_count`s.
  [[nodiscard]] LATENS_HD int64_t cost(int request) const {
    const Item item = whole(request);
    return tiles_of(item) * item.key_end;
  }

  [[nodiscard]] LATENS_HD int stretch_for(int64_t total_cost) const {
    const auto share = ceil_div<int64_t>(total_cost, tiling.tasks);
    const int keys = share < max_keys ? static_cast<int>(share) : max_keys;
    return round_up(larger(keys, tiling.least_keys), tiling.grain);
  }

  [[nodiscard]] LATENS_HD int64_t task_count(int request, int keys) const {
    const Item item = whole(request);
    return tiles_of(item) * stretches_of(item, keys);
  }

  [[nodiscard]] LATENS_HD int visible_columns(int token) const {
    const int request = last_request([&](int other) { return start_of(other) <= token; });
    if (request >= requests) return 0;
    const Item item = whole(request);
    return token < item.first_token ? 0 : columns_of(keys_seen(item, token - item.first_token));
  }

  // Neighbouring tasks read the same keys, which L2 then holds. A task past the causal edge has no keys.
  [[nodiscard]] LATENS_HD ScoringTask task(int64_t index) const {
    const int request = last_request([&](int other) { return first_tasks[other] <= index; });
    Item item = whole(request);
    const int64_t within = index - first_tasks[request];
    const int64_t tiles = tiles_of(item);
    const auto tile = static_cast<int>(within % tiles);
    item.row_begin = tile / cache.heads * tiling.tile_rows;
    item.row_end = smaller(item.row_end, item.row_begin + tiling.tile_rows);
    item.key_begin = static_cast<int>(within / tiles) * *stretch;
    item.key_end = item.key_begin + smaller(*stretch, keys_of_row(item, item.row_end - 1) - item.key_begin);
    return {item, tile % cache.heads};
  }

  // One past the item's last key that a row sees.
  [[nodiscard]] LATENS_HD int keys_of_row(const Item& item, int row) const {
    return keys_seen(item, by_group.divide(row).quotient);
  }

  [[nodiscard]] LATENS_HD float* scores_of(QueryRow row) const {
    return reinterpret_cast<float*>(out.at(row.token - slice_begin, sums_heads ? 0 : row.head));
  }

  [[nodiscard]] LATENS_HD float weight_of(QueryRow row) const {
    const std::byte* at = weights.at(row.token, row.head);
    if (weights.dtype == DType::kFloat32) return *reinterpret_cast<const float*>(at);
    const uint16_t bits = *reinterpret_cast<const uint16_t*>(at);
    return weights.dtype == DType::kBFloat16 ? BF16::decode(bits) : FP16::decode(bits);
  }

 private:
  [[nodiscard]] LATENS_HD int start_of(int request) const {
    if (query_starts == nullptr) return request * tokens_per_request;
    return smaller(larger(query_starts[request], 0), tokens);
  }

  [[nodiscard]] LATENS_HD int columns_of(int keys) const {
    return keys > 0 ? block.divide(keys - 1).quotient + 1 : 0;
  }

  [[nodiscard]] LATENS_HD int64_t tiles_of(const Item& item) const {
    return int64_t{ceil_div(item.row_end, tiling.tile_rows)} * cache.heads;
  }

  LATENS_HD static int stretches_of(const Item& item, int keys) {
    return item.key_end > 0 ? (item.key_end - 1) / keys + 1 : 0;
  }

  LATENS_HD static int keys_seen(const Item& item, int token) {
    return larger(smaller(item.first_position + token + 1, item.key_end), 0);
  }

  // The last of 0 to `requests` for which `begun` holds.
  template <class Begun>
  [[nodiscard]] LATENS_HD int last_request(Begun begun) const {
    int low = 0;
    for (int high = requests; low < high;) {
      const int middle = high - (high - low) / 2;
      if (begun(middle)) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }
};

// A row of a backend's table of scoring kernels.
struct ScoringKernel {
  const char* name;
  const char* (*why_not)(const Scoring&);  // null where it takes the problem
  ScoringTiling (*tiling)(const Scoring&);
  void (*run)(const Scoring&, Stream);  // after the slice is planned
  int tile_rows = kAnyRows;

  [[nodiscard]] bool supports(const Scoring& scoring) const { return why_not(scoring) == nullptr; }
};

}  // namespace latens
