// The caches that one row of a tuned backend's kernel table is for. This header needs no CUDA.
#pragma once

#include <string>
#include <type_traits>

#include "cuda/common/tma_eligibility.h"

namespace latens::common {

using DeepSeekMla = Mla<512, 64>;

// A per-head NVFP4 cache whose V scales are in ScaleOrder::kTokenQuads, as vLLM keeps MiniMax-M3's.
template <int kDim>
struct Interleaved : PerHead<kDim> {};

template <class Shape>
inline constexpr bool kIsInterleaved = std::is_same_v<Shape, Interleaved<Shape::kGeometry.key_dim>>;

struct CacheKind {
  Format format;
  Geometry geometry;
  bool interleaved = false;

  [[nodiscard]] bool takes(const CacheView& cache) const {
    return cache.format() == format && cache.geometry() == geometry &&
           (cache.b.order == ScaleOrder::kTokenQuads) == interleaved &&
           why_not_fetched(cache, interleaved) == nullptr;
  }

  [[nodiscard]] std::string kernel_name(const std::string& family, int rows) const {
    return family + shape_name() + "_" + traits_of(format).name + (interleaved ? "_interleaved" : "") +
           "_rows" + std::to_string(rows);
  }

 private:
  [[nodiscard]] std::string shape_name() const {
    const std::string key = std::to_string(geometry.nope_dim());
    const std::string rope = std::to_string(geometry.rope_dim);
    switch (geometry.values) {
      case ValueChannels::kSeparate:
        return "_d" + key +
               (geometry.value_dim != geometry.key_dim ? "v" + std::to_string(geometry.value_dim) : "");
      case ValueChannels::kLatent:
        return geometry == DeepSeekMla::kGeometry ? "" : "_l" + key + "r" + rope;
      case ValueChannels::kWholeKey:
        return "_entry" + key;
    }
    return {};
  }
};

// Why no row of a tuned table takes the cache.
inline const char* why_not_tuned(const CacheView& cache) {
  const char* reason = why_not_fetched(cache);
  return reason != nullptr ? reason
                           : "it has no kernel for them in that format; docs/models.md lists its shapes";
}

}  // namespace latens::common
