// Every cache, as kernels see it: two planes of encoded rows.
#pragma once

#include "formats/geometry.h"
#include "formats/traits.h"

namespace latens {

// One token and head.
struct Place {
  int page;
  int offset;
  int head;
};

// Strides are in bytes.
struct Paged {
  std::byte* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;

  [[nodiscard]] LATENS_HD std::byte* at(int page, int offset, int head) const {
    return data + page * page_stride + offset * token_stride + head * head_stride;
  }
};

struct GlobalScale {
  const float* tensor = nullptr;
  int head_stride = 0;  // in elements; 0 where all heads share one
  float value = 1.0F;

  [[nodiscard]] LATENS_HD float of(int head) const {
    return tensor != nullptr ? tensor[int64_t{head} * head_stride] : value;
  }
};

// One row of `dim` values for each token and head. A value is code * block scale * global scale.
struct Plane {
  Format format = Format::kBF16;
  int dim = 0;
  int block = 0;  // values per block scale, or 0 where there are none
  ScaleOrder order = ScaleOrder::kPlain;
  Paged codes;
  Paged scales;
  GlobalScale global;
};

// In a latent cache a key is `a` and then its RoPE part, `b`. In a per-head one `a` is K and `b` is V.
struct CacheView {
  ValueChannels values = ValueChannels::kSeparate;
  int num_pages = 0;
  int page_size = 0;
  int heads = 0;
  Plane a;
  Plane b;
  bool unpaged = false;  // one page holds every request's keys, from PageTable::kv_starts on

  [[nodiscard]] LATENS_HD Format format() const { return a.format; }
  [[nodiscard]] LATENS_HD bool is_latent() const { return values != ValueChannels::kSeparate; }
  [[nodiscard]] LATENS_HD int key_dim() const { return is_latent() ? a.dim + b.dim : a.dim; }

  [[nodiscard]] LATENS_HD int value_dim() const {
    return (values == ValueChannels::kSeparate ? 0 : a.dim) + (values == ValueChannels::kLatent ? 0 : b.dim);
  }

  [[nodiscard]] LATENS_HD const GlobalScale& value_scale() const { return is_latent() ? a.global : b.global; }
  [[nodiscard]] Geometry geometry() const { return {values, key_dim(), key_dim() - a.dim, value_dim()}; }
};

}  // namespace latens
