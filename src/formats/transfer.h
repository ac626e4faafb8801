// One checked append or read, as every backend receives it.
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

// `a` and `b` meet the cache's planes of those names: [tokens, cache.heads, plane.dim], in BF16, FP16 or
// float32. A plane of dimension 0 is passed over. A slot outside the cache is skipped by append and read
// as zeros.
struct Transfer {
  CacheView cache;
  Rows a;
  Rows b;
  Slots slots;
  int64_t tokens = 0;

  // Finds a token's slot, and says whether the cache has it.
  LATENS_HD bool locate(int64_t token, Place& place) const {
    const int64_t slot = slots.at(token);
    if (slot < 0 || slot >= int64_t{cache.num_pages} * cache.page_size) return false;
    place.page = static_cast<int>(slot / cache.page_size);
    place.offset = static_cast<int>(slot % cache.page_size);
    return true;
  }
};

}  // namespace latens
