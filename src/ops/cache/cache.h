// Checks a cache, and turns it into the planes that kernels read.
#pragma once

#include "core/checks.h"
#include "formats/cache_view.h"

namespace latens {

// Checks for an operation whose tensors must all be on the cache's device.
Checks checks_for(const char* operation, const Cache& cache, const char* anchor = "the cache");

// What errors call the `a` and `b` of an append.
std::array<const char*, 2> row_names(const Cache& cache);

CacheView view_of(const Checks& checks, const Cache& cache);

// Of the K and V, [tokens, kv_heads, dim], that come with `kv_starts`.
CacheView unpaged_view_of(const Checks& checks, const Cache& cache);

inline bool is_one(const Scale& scale) { return !scale.tensor && scale.value == 1.0F; }

// Of a tensor in `format`, which may have one for each of `heads`.
GlobalScale global_scale(const Checks& checks, const char* name, const Scale& scale, Format format,
                         int heads);

// The element types that may hold a format's codes.
DTypes storage_types(Format format);

}  // namespace latens
