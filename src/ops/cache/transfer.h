// The gather by page table, which MLA's chunked prefill uses, and `append`'s checks.
#pragma once

#include <latens/cache.h>

#include "ops/dispatch/target.h"

namespace latens {

// A range of consecutive positions from each request, packed. All are int32.
struct KeyRanges {
  Tensor page_table;       // [B, max_pages]
  Tensor first_positions;  // [B]
  Tensor kv_starts;        // [B + 1]: each range's first row in the result, and then the number of rows
};

// `read`, of `ranges` and into BF16, FP16 or float32. Where indices go unchecked, a row whose position is
// outside the table, or whose page is outside the cache, reads as zeros.
void gather(const Cache& cache, const KeyRanges& ranges, const Tensor& a, const Tensor& b, Stream stream);

transform::Append checked_append(const Checks& checks, const Target& target, const Cache& cache,
                                 const Tensor& a, const Tensor& b, const Tensor& slots, Method method);

}  // namespace latens
