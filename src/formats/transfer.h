// One checked append, read or gather, as every backend receives it.
#pragma once

#include "formats/plane.h"

namespace latens {

// int32 or int64 [tokens].
struct Slots {
  const std::byte* data = nullptr;
  int64_t stride = 0;  // in bytes
  DType dtype = DType::kInt32;

  [[nodiscard]] LATENS_HD int64_t at(int64_t token) const {
    const std::byte* slot = data + token * stride;
    return dtype == DType::kInt64 ? *reinterpret_cast<const int64_t*>(slot)
                                  : *reinterpret_cast<const int*>(slot);
  }
};

// The slots of a gather: a range of consecutive positions from each request, found through its page table.
struct PagedSlots {
  const int* page_table = nullptr;  // [requests, max_pages]
  int64_t table_stride = 0;         // in elements
  const int* first_positions = nullptr;
  const int* kv_starts = nullptr;  // [requests + 1]: each range's first token
  int requests = 0;
  int max_pages = 0;

  struct Key {
    int request;
    int64_t position;  // negative where the token is in no range
  };

  // Whatever the arrays hold, nothing outside them is read.
  [[nodiscard]] LATENS_HD Key find(int64_t token) const {
    int request = 0;  // the last one that starts at or before the token
    for (int end = requests; end - request > 1;) {
      const int middle = request + (end - request) / 2;
      (kv_starts[middle] <= token ? request : end) = middle;
    }
    if (token < kv_starts[request] || token >= kv_starts[request + 1]) return {request, -1};
    return {request, token - kv_starts[request] + first_positions[request]};
  }

  // Negative where the token has no position inside the table.
  [[nodiscard]] LATENS_HD int64_t at(int64_t token, int page_size) const {
    const auto [request, position] = find(token);
    if (position < 0 || position >= int64_t{max_pages} * page_size) return -1;
    const int64_t page = page_table[request * table_stride + position / page_size];
    return page * page_size + position % page_size;
  }
};

// `a` and `b` meet the cache's planes of those names: [tokens, cache.heads, plane.dim], in BF16, FP16 or
// float32. A plane of dimension 0 is passed over. A slot outside the cache is skipped by append and read
// as zeros.
struct Transfer {
  CacheView cache;
  Rows a;
  Rows b;
  Slots slots;
  PagedSlots paged;  // in place of `slots`, if it has requests
  int64_t tokens = 0;

  // Finds a token's slot, and says whether the cache has it.
  LATENS_HD bool locate(int64_t token, Place& place) const {
    const int64_t slot = paged.requests > 0 ? paged.at(token, cache.page_size) : slots.at(token);
    if (slot < 0 || slot >= int64_t{cache.num_pages} * cache.page_size) return false;
    place.page = static_cast<int>(slot / cache.page_size);
    place.offset = static_cast<int>(slot % cache.page_size);
    return true;
  }
};

}  // namespace latens
