// One checked attention call, as every backend receives it.
#pragma once

#include "core/divisor.h"
#include "formats/cache_view.h"
#include "schedule/work_list.h"

namespace latens {

struct PageTable {
  const int* data = nullptr;
  int64_t stride = 0;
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
};

struct Problem {
  CacheView cache;
  PageTable pages;
  Rows q;       // the part that meets plane `a`
  Rows q_rope;  // MLA: the part that meets plane `b`
  Rows out;
  Rows lse;
  int tokens = 0;  // of this call's q, which may be fewer than the plan's
  int group = 0;   // query heads per KV head
  Divisor by_group{1};
  float scale = 0;

  // The page that holds a request's key. A wrong entry is clamped, so it stays inside the cache.
  [[nodiscard]] LATENS_HD int page_of(int request, int page_index) const {
    const auto page = static_cast<uint32_t>(pages.data[request * pages.stride + page_index]);
    return static_cast<int>(std::min(page, static_cast<uint32_t>(cache.num_pages - 1)));
  }

  // `unit` is an Item or a Part. Rows from this one on must be neither read nor written.
  template <class Unit>
  [[nodiscard]] LATENS_HD int row_end(const Unit& unit) const {
    return std::min(unit.row_end, (tokens - unit.first_token) * group);
  }

  template <class Unit>
  [[nodiscard]] LATENS_HD QueryRow query_row(const Unit& unit, int kv_head, int row) const {
    const auto [token, head] = by_group.divide(row);
    return {unit.first_token + token, kv_head * group + head};
  }

  [[nodiscard]] LATENS_HD int visible_end(const Item& item, int row) const {
    return item.visible_end(by_group.divide(row).quotient);
  }

  [[nodiscard]] LATENS_HD Destination result(QueryRow row) const {
    auto* row_lse = lse.data != nullptr ? reinterpret_cast<float*>(lse.at(row.token, row.head)) : nullptr;
    return {out.at(row.token, row.head), row_lse, out.dtype};
  }

  [[nodiscard]] LATENS_HD int64_t partial_index(const WorkList& work, int slot, int kv_head,
                                                int unit_row) const {
    return (int64_t{slot} * work.geometry.unit_rows() + unit_row) * cache.heads + kv_head;
  }

  [[nodiscard]] LATENS_HD Destination destination(const WorkList& work, const Item& item, int kv_head,
                                                  int row) const {
    if (item.slot == kNoSlot) return result(query_row(item, kv_head, row));
    const int64_t index = partial_index(work, item.slot, kv_head, row - item.row_begin);
    return {reinterpret_cast<std::byte*>(work.partial_out + index * cache.values().dim),
            work.partial_lse + index, DType::kFloat32};
  }
};

}  // namespace latens
