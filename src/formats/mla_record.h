// Where the parts of an MLA token's record lie. docs/formats.md gives the same as a table.
#pragma once

#include "formats/cache_view.h"
#include "formats/fp8_block.h"
#include "formats/nvfp4.h"

namespace latens {

// In bytes. The latent's codes come first.
struct MlaRecord {
  int64_t rope = 0;
  int64_t scales = 0;
  int64_t size = 0;
};

// What a format's latent dimension must be a multiple of.
LATENS_HD constexpr int mla_latent_multiple(Format format) {
  if (format == Format::kNVFP4) return 4 * nvfp4::kBlock;
  return format == Format::kFP8Block ? fp8_block::kMlaBlock : 1;
}

LATENS_HD constexpr MlaRecord mla_record(Format format, int64_t latent_dim, int64_t rope_dim) {
  MlaRecord record;
  if (format == Format::kNVFP4) {
    record.rope = latent_dim / 2;
    record.scales = record.rope + rope_dim;
    record.size = record.scales + latent_dim / nvfp4::kBlock;
  } else if (format == Format::kFP8Block) {
    record.scales = latent_dim;
    record.rope = record.scales + 4 * (latent_dim / fp8_block::kMlaBlock);
    record.size = record.rope + 2 * rope_dim;
  } else {
    int64_t bytes = format == Format::kFP32 ? 4 : 2;
    if (format == Format::kFP8) bytes = 1;
    record.rope = bytes * latent_dim;
    record.size = bytes * (latent_dim + rope_dim);
  }
  record.size = round_up<int64_t>(record.size, 16);
  return record;
}

// Fills in the two planes of an MLA cache whose records are `records`.
inline void set_mla_planes(CacheView& cache, Format format, int latent_dim, int rope_dim,
                           const Paged& records, const GlobalScale& global) {
  const MlaRecord record = mla_record(format, latent_dim, rope_dim);
  const auto part = [&](int64_t offset) {
    Paged paged = records;
    if (paged.data != nullptr) paged.data += offset;
    return paged;
  };
  cache.a = {format, latent_dim, 0, ScaleOrder::kPlain, records, {}, global};
  cache.b = {format, rope_dim, 0, ScaleOrder::kPlain, part(record.rope), {}, global};
  if (format != Format::kNVFP4 && format != Format::kFP8Block) return;
  const bool is_nvfp4 = format == Format::kNVFP4;
  cache.a.block = is_nvfp4 ? nvfp4::kBlock : fp8_block::kMlaBlock;
  cache.a.order = is_nvfp4 ? ScaleOrder::kQuarters : ScaleOrder::kPlain;
  cache.a.scales = part(record.scales);
  cache.b.format = is_nvfp4 ? Format::kFP8 : Format::kBF16;
  cache.b.global = {};
}

}  // namespace latens
