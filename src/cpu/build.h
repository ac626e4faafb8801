// What each build of the cache and attention kernels offers.
#pragma once

#include "cpu/isa.h"
#include "formats/transfer.h"
#include "problems/attention/merge.h"
#include "problems/attention/problem.h"

namespace latens::cpu {

inline constexpr int kTileRows = 64;
inline constexpr int kTileKeys = 64;
inline constexpr int kMaxDim = 4096;  // of a key or a value, whose tiles live on the stack

// Each function is the work of one thread.
struct Build {
  void (*append)(const Transfer&, Method, int64_t token);
  void (*read)(const Transfer&, int64_t token);
  void (*merge)(const Merge&, int64_t token);
  void (*attend)(const Problem&, const WorkList&, const Item&);
  void (*merge_splits)(const Problem&, const WorkList&, int slice);
};

}  // namespace latens::cpu
