// Which caches TMA, and so common::Fetch, can read. This header needs no CUDA.
#pragma once

#include <numeric>
#include <utility>

#include "formats/cache_view.h"

namespace latens::common {

// Null where it can read every plane that the cache has. A tensor map's strides are unsigned and have 40
// bits.
inline const char* why_not_fetched(const CacheView& cache) {
  const auto aligned = [&](const Paged& rows, int bytes) {
    bool fits = reinterpret_cast<uintptr_t>(rows.data) % bytes == 0;
    for (const auto& [count, stride] : {std::pair{cache.num_pages, rows.page_stride},
                                        {cache.page_size, rows.token_stride},
                                        {cache.heads, rows.head_stride}}) {
      fits = fits && (count == 1 || (stride > 0 && stride % bytes == 0 && stride >> 40 == 0));
    }
    return fits;
  };
  if (cache.num_pages == 0) return "the cache has no pages";
  for (const Plane& plane : {cache.a, cache.b}) {
    if (plane.dim == 0) continue;
    if (!aligned(plane.codes, 16))
      return "the cache's address and strides must be positive multiples of 16 bytes";
    if (cache.mla || plane.format != Format::kNVFP4) continue;
    if (plane.order != ScaleOrder::kPlain) return "it does not read interleaved V scales";
    if (!aligned(plane.scales, std::gcd(plane.dim / 16, 16)))
      return "each head's block scales must be aligned to their size";
  }
  return nullptr;
}

}  // namespace latens::common
