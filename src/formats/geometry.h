// The shape of a cache's rows, whatever their format.
#pragma once

#include "core/common.h"

namespace latens {

inline constexpr int kEntryDim = 512;

// Which channels are values.
enum class ValueChannels : uint8_t {
  kSeparate,  // per-head attention: rows of their own
  kLatent,    // MLA: the key without its RoPE part
  kWholeKey,  // DeepSeek-V4: the key with its RoPE part
};

struct Geometry {
  ValueChannels values = ValueChannels::kSeparate;
  int key_dim = 0;
  int rope_dim = 0;  // the key's last channels, where they are stored apart from the rest
  int value_dim = 0;

  static constexpr Geometry per_head(int key_dim, int value_dim) {
    return {ValueChannels::kSeparate, key_dim, 0, value_dim};
  }

  static constexpr Geometry mla(int latent_dim, int rope_dim) {
    return {ValueChannels::kLatent, latent_dim + rope_dim, rope_dim, latent_dim};
  }

  // DeepSeek-V4's entries, whose last `bf16_dim` channels are not quantized.
  static constexpr Geometry entry(int dim, int bf16_dim) {
    return {ValueChannels::kWholeKey, dim, bf16_dim, dim};
  }

  // Whether all query heads share one vector, which is both key and value.
  [[nodiscard]] constexpr bool is_latent() const { return values != ValueChannels::kSeparate; }
  // The key's channels before its RoPE part.
  [[nodiscard]] constexpr int nope_dim() const { return key_dim - rope_dim; }

  bool operator==(const Geometry&) const = default;
};

// The same as types, because nvcc cannot launch a kernel whose template argument is a struct value.
template <int kKeyDim, int kValueDim = kKeyDim>
struct PerHead {
  static constexpr Geometry kGeometry = Geometry::per_head(kKeyDim, kValueDim);
};

template <int kLatentDim, int kRopeDim>
struct Mla {
  static constexpr Geometry kGeometry = Geometry::mla(kLatentDim, kRopeDim);
};

template <int kBf16Dim = 0>
struct Entry {
  static constexpr Geometry kGeometry = Geometry::entry(kEntryDim, kBf16Dim);
};

}  // namespace latens
