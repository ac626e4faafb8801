// Which caches and matrices TMA can read. This header needs no CUDA.
#pragma once

#include <initializer_list>
#include <numeric>
#include <utility>

#include "formats/cache_view.h"
#include "problems/gemm/tiled_gemm.h"

namespace latens::common {

// Of copies that move `bytes` at a time, along axes given as their size and stride. A tensor map's strides
// are unsigned and have 40 bits.
inline bool is_copyable(const void* data, std::initializer_list<std::pair<int, int64_t>> axes,
                        int bytes = 16) {
  bool fits = reinterpret_cast<uintptr_t>(data) % bytes == 0;
  for (const auto& [size, stride] : axes)
    fits = fits && (size == 1 || (stride > 0 && stride % bytes == 0 && stride >> 40 == 0));
  return fits;
}

// Null where common::Fetch can read every plane that the cache has. Only some kernels take interleaved
// scales.
inline const char* why_not_fetched(const CacheView& cache, bool interleaved = false) {
  const auto fits = [&](const Paged& rows, int bytes) {
    return is_copyable(rows.data,
                       {{cache.num_pages, rows.page_stride},
                        {cache.page_size, rows.token_stride},
                        {cache.heads, rows.head_stride}},
                       bytes);
  };
  for (const Plane& plane : {cache.a, cache.b}) {
    if (plane.dim == 0) continue;
    if (!fits(plane.codes, 16))
      return "the cache's address and strides must be positive multiples of 16 bytes";
    // An MLA record's scales come with its codes.
    if (cache.values == ValueChannels::kLatent || plane.block == 0) continue;
    if (plane.order != ScaleOrder::kPlain && !interleaved)
      return "it has no kernel for these interleaved V scales";
    if (!fits(plane.scales, std::gcd(plane.dim / plane.block, 16)))
      return "each head's block scales must be aligned to their size";
  }
  return nullptr;
}

// A matrix's tensor map takes its stride even for one row.
inline bool suits_tma(const ByteRows& rows) {
  return rows.bytes == 0 || (rows.stride >= rows.bytes && is_copyable(rows.data, {{2, rows.stride}}));
}

inline bool suits_tma(const MatrixView& matrix) {
  return matrix.columns > 0 && suits_tma(codes_of(matrix)) && suits_tma(scales_of(matrix));
}

}  // namespace latens::common
