// Paces the producer of a GEMM.
#pragma once

#include "cuda/common/layout.cuh"
#include "cuda/ptx/mbarrier.cuh"

namespace latens::sm90 {

// Limits the stages that are under way. Once memory is busy, more would only delay the loads that something
// waits for.
struct StageWindow {
  int spare;  // at most the ring's size
  common::RingCursor<> oldest{};

  // Comes before each stage's copies.
  __device__ void admit(ptx::Barrier* full, int stages) {
    if (spare > 0) {
      --spare;
    } else {
      full[oldest.stage].wait(oldest.phase);
      oldest.advance(1, stages);
    }
  }
};

}  // namespace latens::sm90
