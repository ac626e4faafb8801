// Where the parts of an MLA token's record lie. docs/formats.md gives the same as a table.
#pragma once

#include "formats/cache_view.h"

namespace latens {

// In bytes. The latent's codes come first.
struct MlaRecord {
  int64_t rope = 0;
  int64_t scales = 0;
  int64_t size = 0;
};

// What a format's latent dimension must be a multiple of.
LATENS_HD constexpr int mla_latent_multiple(Format format) {
  const FormatTraits::Record record = traits_of(format).record;
  return larger(record.block, 1) * (record.order == ScaleOrder::kQuarters ? 4 : 1);
}

LATENS_HD constexpr MlaRecord mla_record(Format format, int latent_dim, int rope_dim) {
  const FormatTraits traits = traits_of(format);
  const int codes = code_bytes(format, latent_dim);
  const int rope = code_bytes(traits.record.rope, rope_dim);
  const int scales =
      traits.record.block > 0 ? latent_dim / traits.record.block * size_of(traits.scale_dtype) : 0;
  const int size = round_up(codes + rope + scales, 16);
  return traits.record.scales_first ? MlaRecord{codes + scales, codes, size}
                                    : MlaRecord{codes, codes + rope, size};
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
  const FormatTraits::Record parts = traits_of(format).record;
  cache.a = {format,      latent_dim, parts.block,
             parts.order, records,    parts.block > 0 ? part(record.scales) : Paged{},
             global};
  cache.b = {parts.rope,
             rope_dim,
             0,
             ScaleOrder::kPlain,
             part(record.rope),
             {},
             parts.rope == format ? global : GlobalScale{}};
}

}  // namespace latens
