// Every cache, as kernels see it: two planes of encoded rows.
#pragma once

#include <latens/cache.h>

#include "core/common.h"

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

// Where NVFP4 scale `s` of a row of `S` lies.
enum class ScaleOrder : uint8_t {
  kPlain,
  kQuarters,    // MLA records: (S / 4) * (s % 4) + s / 4
  kTokenQuads,  // interleaved V scales: (t / 4) * 4 * S + 4 * s + t % 4, within a page and head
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

// MLA: `a` is the latent and `b` is RoPE; a key is both and a value is `a`. Otherwise `a` is K and `b` is V.
struct CacheView {
  bool mla = false;
  int num_pages = 0;
  int page_size = 0;
  int heads = 0;
  Plane a;
  Plane b;
  bool unpaged = false;  // one page holds every request's keys, from PageTable::kv_starts on

  [[nodiscard]] LATENS_HD Format format() const { return a.format; }
  [[nodiscard]] LATENS_HD int key_dim() const { return mla ? a.dim + b.dim : a.dim; }
  [[nodiscard]] LATENS_HD const Plane& values() const { return mla ? a : b; }
};

}  // namespace latens
