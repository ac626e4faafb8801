// DeepSeek-V4's records of one entry, which is both key and value. docs/formats.md gives the same as a table.
#pragma once

#include <algorithm>

#include "formats/cache_view.h"

namespace latens {

// Codes, then the channels that stay BF16. Block scales follow those, or else the page's last entry.
struct EntryRecord {
  int bytes;
  Format format;
  int block;
  int bf16_dim;
  bool has_two_layouts;

  [[nodiscard]] constexpr int coded_dim() const { return kEntryDim - bf16_dim; }
  [[nodiscard]] constexpr int row_bytes() const { return code_bytes(format, coded_dim()) + 2 * bf16_dim; }
};

inline constexpr EntryRecord kEntryRecords[] = {{584, Format::kMXFP8, 64, 64, false},
                                                {528, Format::kMXFP8, 32, 0, true},
                                                {288, Format::kNVFP4, 16, 0, true}};

// There must be one.
constexpr EntryRecord entry_record(Format format, int bf16_dim) {
  return *std::ranges::find_if(kEntryRecords, [&](const EntryRecord& record) {
    return record.format == format && record.bf16_dim == bf16_dim;
  });
}

inline void set_entry_planes(CacheView& cache, const EntryRecord& record, ScalesAfter scales_after,
                             const Paged& records) {
  const bool apart = scales_after == ScalesAfter::kPage;
  const auto part = [&](int64_t offset, int stride_apart) {
    return Paged{records.data + offset, records.page_stride, apart ? stride_apart : records.token_stride, 0};
  };
  const int row = record.row_bytes();
  const Paged scales = part(apart ? int64_t{cache.page_size} * row : row, record.bytes - row);
  cache.a = {record.format, record.coded_dim(), record.block, ScaleOrder::kPlain, part(0, row), scales, {}};
  cache.b = {
      Format::kBF16, record.bf16_dim, 0, ScaleOrder::kPlain, part(row - 2 * record.bf16_dim, row), {}, {}};
}

}  // namespace latens
