// Paged caches, as views of the caller's memory. docs/formats.md gives the bytes.
#pragma once

#include <latens/tensor.h>

#include <cstdint>
#include <optional>
#include <variant>

namespace latens {

// Only a KVCache of keys alone holds kMXFP4, and only an EntryCache kMXFP8.
enum class Format : std::uint8_t { kBF16, kFP16, kFP32, kFP8, kFP8Block, kNVFP4, kMXFP4, kMXFP8 };

// How NVFP4 block scales are chosen.
enum class Method : std::uint8_t { kSearch, kNearest };

// A number, or a float32 tensor on the cache's device, which a captured graph sees change.
struct Scale {
  float value = 1.0F;
  Tensor tensor{};  // [1], or [kv_heads]
};

// A cache with one holds its keys centred, scaled and rotated, which FP8 and NVFP4 round far better. Each is
// contiguous float32 [kv_heads, key dim]. Without `scales` there is no transform.
struct KeyTransform {
  Tensor scales{};
  Tensor mean{};   // may be left out
  Tensor query{};  // the mean query, scaled and rotated; with it, NVFP4's rounding is score-aware
};

struct MLACache {
  Tensor data;  // [pages, page_size, record]
  Format format = Format::kBF16;
  int latent_dim = 512;
  int rope_dim = 64;
  Scale scale{};
  KeyTransform transform{};
  Tensor residuals{};  // bytes [pages, record]: what rounding took from each page's first token
};

struct KVCache {
  Tensor k;  // [pages, page_size, kv_heads, dim], with dim / 2 bytes in NVFP4 and MXFP4
  Tensor v;  // not given in a cache of keys alone
  Format format = Format::kBF16;
  Tensor k_block_scales{};
  Tensor v_block_scales{};
  Scale k_scale{};
  Scale v_scale{};
  bool interleaved_v_scales = false;
  KeyTransform transform{};
  Tensor residuals{};  // bytes [pages, bytes of a token], as in an MLACache
};

// Whether an entry's block scales follow its own codes, or those of its whole page.
enum class ScalesAfter : std::uint8_t { kEntry, kPage };

// DeepSeek-V4's: one entry of 512 channels for each slot, which is both key and value.
struct EntryCache {
  Tensor data;                                // bytes [pages, page_size, 584, 528 or 288]
  std::optional<ScalesAfter> scales_after{};  // may be left out for 584, which has one layout
};

using Cache = std::variant<MLACache, KVCache, EntryCache>;

// The bytes that one token takes in an MLA cache.
LATENS_API std::int64_t mla_record_bytes(Format format, int latent_dim = 512, int rope_dim = 64);

// Quantizes (latent [T, L], rope [T, R]) or (k, v [T, kv_heads, dim]) into `slots`, int32 or int64 [T].
// An EntryCache takes `a` [T, 512] alone. A slot is page * page_size + offset, and a negative one is skipped.
LATENS_API void append(const Cache& cache, const Tensor& a, const Tensor& b, const Tensor& slots,
                       Method method = Method::kSearch, Stream stream = nullptr);

// Writes what the cache holds at `slots` to float32 `a` and `b`.
LATENS_API void read(const Cache& cache, const Tensor& slots, const Tensor& a, const Tensor& b,
                     Stream stream = nullptr);

}  // namespace latens
