// Checks a cache's transform and residuals.
#pragma once

#include "core/checks.h"
#include "formats/transform.h"

namespace latens {

// `view` is that of `cache`. The result's transform is empty where the cache has none.
TransformedCache transformed_view_of(const Checks& checks, const Cache& cache, const CacheView& view);

}  // namespace latens
