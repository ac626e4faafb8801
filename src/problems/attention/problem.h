// One checked attention call, as every backend receives it.
#pragma once

#include <algorithm>
#include <limits>

#include "core/divisor.h"
#include "formats/transform.h"
#include "problems/attention/mask.h"
#include "problems/attention/work_list.h"

namespace latens {

struct PageTable {
  const int* data = nullptr;
  int64_t stride = 0;
  const int* kv_starts = nullptr;  // of an unpaged cache, where any `data` gives its only page
  const int* lengths = nullptr;    // where each KV head has a row of its own: the keys in each
};

// What a page table's entries count. A selection's table cuts each page into several runs of keys.
struct Runs {
  Divisor keys{1};
  Divisor per_page{1};
  uint32_t last = 0;

  Runs() = default;
  Runs(const CacheView& cache, int run)
      : keys(larger(run, 1)),
        per_page(larger(cache.page_size / keys.value, 1)),
        last(larger(cache.num_pages * per_page.value - 1, 0)) {}

  [[nodiscard]] LATENS_HD int number(Place place) const {
    return place.page * per_page.value + keys.divide(place.offset).quotient;
  }
};

struct QueryRow {
  int token;
  int head;
};

// Where one row's result goes. `lse` may be null.
struct Destination {
  std::byte* out;
  float* lse;
  DType dtype;
  float empty_lse = -kInfinity;

  LATENS_HD void write_lse(float value) const {
    if (lse != nullptr) *lse = value == -kInfinity ? empty_lse : value;
  }
};

LATENS_HD float sum_of(const std::byte* floats, int count) {
  float sum = 0;
  constexpr int kAtOnce = 12;  // loads that a GPU has under way
  for (int first = 0; first < count; first += kAtOnce) {
    LATENS_UNROLLED
    for (int i = first; i < first + kAtOnce; ++i)
      sum += i < count ? reinterpret_cast<const float*>(floats)[i] : 0;
  }
  return sum;
}

struct Problem {
  CacheView cache;
  PageTable pages;
  Runs runs;
  bool selected = false;  // whether each token is a request, of the keys that it selected
  Rows q;                 // the part that meets plane `a`
  Rows q_rope;            // MLA: the part that meets plane `b`
  Rows out;
  Rows lse;
  float empty_lse = -kInfinity;  // of a row that sees no key
  // Where not null: [tokens, heads], which a kernel that `finds_max_logits` raises to each row's largest
  // score.
  float* max_logits = nullptr;
  int tokens = 0;  // of this call's q, which may be fewer than the plan's
  int group = 0;   // query heads per KV head
  Divisor by_group{1};
  float scale = 0;
  GlobalScale q_scale;
  float softcap = 0;  // 0: none
  float inverse_softcap = 0;
  const float* sinks = nullptr;  // [heads]; null on any shard but the first
  Mask mask;
  Tree tree;
  const Gathered* gathered = nullptr;  // set for the list of groups, whose tokens are counted along it
  bool fp8_products = false;           // whether a kernel may round its operands to E4M3
  // A cache's, for a kernel that `transforms`.
  Transform transform;
  Residuals residuals;
  // For any other, problems/transform/attention.h applies those, and sets these.
  int first_key = 0;     // no row sees an earlier one
  int offset_terms = 0;  // where the softcap needs `offsets`
  Rows offsets;

  // Where a request's key lies. A wrong entry is clamped, so it stays inside the cache.
  [[nodiscard]] LATENS_HD Place place_of(int request, int key, int head = 0) const {
    const auto [column, offset] = runs.keys.divide(key);
    const auto entry = static_cast<uint32_t>(pages.data[request * pages.stride + column]);
    const auto [page, run] = runs.per_page.divide(static_cast<int>(entry < runs.last ? entry : runs.last));
    return {page, run * runs.keys.value + offset, head};
  }

  // The item as one KV head runs it.
  [[nodiscard]] LATENS_HD Item of_head(Item item, int kv_head) const {
    if (pages.lengths == nullptr || item.key_begin == item.key_end) return item;
    item.request = item.request * cache.heads + kv_head;
    item.key_end = larger(item.key_begin, smaller(item.key_end, pages.lengths[item.request]));
    return item;
  }

  // To be added to a request's keys before they are divided into pages and offsets.
  [[nodiscard]] LATENS_HD int key_offset(int request) const {
    return pages.kv_starts != nullptr ? smaller(larger(pages.kv_starts[request], 0), cache.page_size) : 0;
  }

  // `unit` is an Item or a Part. Rows from this one on must be neither read nor written.
  template <class Unit>
  [[nodiscard]] LATENS_HD int row_end(const Unit& unit) const {
    return smaller(unit.row_end, (tokens - unit.first_token) * group);
  }

  template <class Unit>
  [[nodiscard]] LATENS_HD QueryRow query_row(const Unit& unit, int kv_head, int row) const {
    const auto [token, head] = by_group.divide(row);
    return {unit.first_token + token, kv_head * group + head};
  }

  // Where a row's query lies in q.
  [[nodiscard]] LATENS_HD QueryRow source_row(const Item& item, int kv_head, int row) const {
    QueryRow source = query_row(item, kv_head, row);
    if (gathered != nullptr) source.token = smaller(gathered[source.token].token, tokens - 1);
    return source;
  }

  // What turns the product of a query and a key into a score, but for the cache's scales.
  [[nodiscard]] LATENS_HD float score_scale(int kv_head) const { return scale * q_scale.of(kv_head); }

  // What centring took from a row's scores. `row` is below row_end(item).
  [[nodiscard]] LATENS_HD float score_offset(const Item& item, int kv_head, int row) const {
    if (offset_terms == 0) return 0;
    const QueryRow source = source_row(item, kv_head, row);
    return scale * sum_of(offsets.at(source.token, source.head), offset_terms);
  }

  [[nodiscard]] LATENS_HD bool has_tree() const { return tree.sees != nullptr; }

  // No row of the request sees an earlier key, whose slot and page-table entry may hold anything.
  [[nodiscard]] LATENS_HD int first_used_key(const Item& item) const {
    return mask.has_window() ? mask.begin(item.first_position) : 0;
  }

  // The item's keys that a row sees, or with a tree mask may see. Neither end falls as `row` rises.
  [[nodiscard]] LATENS_HD KeyRange visible(const Item& item, int row) const {
    if (has_tree()) return within(item, first_used_key(item), item.key_end);
    const int position = item.first_position + by_group.divide(row).quotient;
    return within(item, mask.begin(position), mask.end(position));
  }

  // The item's keys that need no mask for any of these rows.
  [[nodiscard]] LATENS_HD KeyRange seen_by_all(const Item& item, int row_begin, int row_end) const {
    if (!has_tree())
      return {visible(item, larger(row_begin, row_end - 1)).begin, visible(item, row_begin).end};
    return within(item, mask.begin(item.first_position + tree.width - 1),
                  mask.keys_before(item.first_position));
  }

  // `visible` from a key's side, where there is no tree mask: the rows that see it. Those past the item's see
  // what its last does, so that they never sway a decision that a tile's rows share.
  [[nodiscard]] LATENS_HD KeyRange rows_seeing(const Item& item, int key) const {
    const int token = mask.position_of(key) - item.first_position;
    const int begin = mask.causal ? larger(token, 0) * group : 0;
    if (key < first_key || key >= item.key_end || begin >= row_end(item)) return {0, 0};
    const int end = (smaller(larger(token, -mask.window), tokens - mask.window) + mask.window) * group;
    return {begin, end < row_end(item) ? end : std::numeric_limits<int>::max()};
  }

  // The whole rule. It may be asked of rows and keys past the item's.
  [[nodiscard]] LATENS_HD bool sees(const Item& item, int row, int key) const {
    if (row >= row_end(item) || !visible(item, row).holds(key)) return false;
    if (!has_tree()) return true;
    const int token = item.first_token + by_group.divide(row).quotient;
    const int other = mask.position_of(key) - item.first_position;  // negative for an older token
    if (other >= 0 && (other >= tree.width || tree.sees[token * tree.stride + other] == 0)) return false;
    if (!mask.has_window()) return true;
    return tree.depths[token] - (other >= 0 ? tree.depths[item.first_token + other] : other) < mask.window;
  }

  // The logit, in natural log, that this item adds to a row, or -inf.
  [[nodiscard]] LATENS_HD float sink(const Item& item, int kv_head, int row) const {
    return sinks != nullptr && item.leads ? sinks[query_row(item, kv_head, row).head] : -kInfinity;
  }

  [[nodiscard]] LATENS_HD Destination result(QueryRow row) const {
    auto* row_lse = lse.data != nullptr ? reinterpret_cast<float*>(lse.at(row.token, row.head)) : nullptr;
    return {out.at(row.token, row.head), row_lse, out.dtype, empty_lse};
  }

  [[nodiscard]] LATENS_HD Destination partial(const WorkList& work, int partial_row, int kv_head) const {
    const int64_t index = int64_t{partial_row} * cache.heads + kv_head;
    return {reinterpret_cast<std::byte*>(work.partial_out + index * cache.value_dim()),
            work.partial_lse + index, DType::kFloat32};
  }

  // `row` is below row_end(item).
  [[nodiscard]] LATENS_HD Destination destination(const WorkList& work, const Item& item, int kv_head,
                                                  int row) const {
    if (item.partial == kWhole) return result(query_row(item, kv_head, row));
    int partial_row = item.partial + row - item.row_begin;
    if (gathered != nullptr) {
      const auto [token, head] = by_group.divide(row);
      const Gathered& to = gathered[item.first_token + token];
      partial_row = to.partial + item.partial * to.stride + head;
    }
    return partial(work, partial_row, kv_head);
  }

 private:
  [[nodiscard]] LATENS_HD KeyRange within(const Item& item, int begin, int end) const {
    return {larger(larger(begin, first_key), item.key_begin), smaller(end, item.key_end)};
  }
};

}  // namespace latens
