// The largest problems that are taken. They keep every count and index in a kernel within an int.
#pragma once

#include "problems/attention/mask.h"

namespace latens::limits {

inline constexpr int64_t kCount = kMaxPositions;  // of pages, slots in a page, requests, T * H, keys
inline constexpr int kKvHeads = 65535;
inline constexpr int kDim = 1 << 16;
inline constexpr int kSplits = 1024;
inline constexpr int kVocabulary = 1 << 24;  // the sampler counts in float32

}  // namespace latens::limits
