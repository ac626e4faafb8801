// The caches that one row of a tuned backend's kernel table is for. This header needs no CUDA.
#pragma once

#include <string>

#include "cuda/common/tma_eligibility.h"

namespace latens::common {

// The one latent geometry that has tuned kernels.
using DeepSeekMla = Mla<512, 64>;

struct CacheKind {
  Format format;
  Geometry geometry;

  [[nodiscard]] bool takes(const CacheView& cache) const {
    return cache.format() == format && cache.geometry() == geometry && why_not_fetched(cache) == nullptr;
  }

  [[nodiscard]] std::string kernel_name(const std::string& family, int rows) const {
    return family + (geometry.is_latent() ? "_" : "_d" + std::to_string(geometry.key_dim) + "_") +
           traits_of(format).name + "_rows" + std::to_string(rows);
  }
};

// Why no row of a tuned table takes the cache.
inline const char* why_not_tuned(const CacheView& cache) {
  const Geometry geometry = cache.geometry();
  if (geometry.is_latent() && geometry != DeepSeekMla::kGeometry)
    return "MLA needs latent_dim 512 and rope_dim 64";
  const auto is = [&](int key_dim, int value_dim) {
    return geometry == Geometry::per_head(key_dim, value_dim);
  };
  if (!geometry.is_latent() && !is(64, 64) && !is(128, 128) && !is(256, 256) && !is(192, 128))
    return "keys and values need the same dimension, of 64, 128 or 256, or 192 and 128";
  const char* reason = why_not_fetched(cache);
  return reason != nullptr ? reason : "it has no kernel for the cache's format";
}

}  // namespace latens::common
