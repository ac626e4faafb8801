// Attention to listed slots of one or two entry caches, in one softmax, as its kernel receives it.
#pragma once

#include <cmath>

#include "core/divisor.h"
#include "formats/cache_view.h"

namespace latens {

inline constexpr int kEntryLists = 2;

// The slots that each token selected of one cache. One that the cache lacks is skipped.
struct SlotList {
  CacheView cache;
  Divisor page_size{1};
  Rows slots;  // int32 [tokens, k]
  int k = 0;

  [[nodiscard]] LATENS_HD int capacity() const { return cache.num_pages * cache.page_size; }
};

struct EntryAttention {
  SlotList lists[kEntryLists];  // one that is not given has a `k` of 0
  Rows q;
  Rows out;
  Rows lse;
  int tokens = 0;
  int heads = 0;
  float scale = 0;
  const float* sinks = nullptr;  // [heads]
  // FlashMLA's lse leaves the sink out, and is +inf for a row that sees no key.
  bool lse_as_flash_mla = false;

  struct Share {
    float of_keys;  // in the row's probability
    float lse;      // as the caller gets it
  };

  // From the lse of a row's keys alone.
  [[nodiscard]] LATENS_HD Share with_sink(int head, float keys) const {
    const float sink = sinks != nullptr ? sinks[head] : -kInfinity;
    if (keys == -kInfinity) return {0, lse_as_flash_mla ? kInfinity : sink};
    const float larger = fmaxf(keys, sink);
    const float sum = 1 + expf(-fabsf(keys - sink));
    return {expf(keys - larger) / sum, lse_as_flash_mla ? keys : larger + logf(sum)};
  }
};

}  // namespace latens
