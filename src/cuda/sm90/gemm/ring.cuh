// Walks a ring of stages whose size is not a constant.
#pragma once

#include "cuda/ptx/mbarrier.cuh"

namespace latens::sm90 {

// A stage, and the parity of its mbarrier's phase.
struct StageCursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance(int by, int stages) {
    stage += by;
    if (stage < stages) return;
    stage -= stages;
    phase ^= 1;
  }
};

// Limits the stages that are under way. Once memory is busy, more would only delay the loads that something
// waits for.
struct StageWindow {
  int spare;  // at most the ring's size
  StageCursor oldest{};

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
