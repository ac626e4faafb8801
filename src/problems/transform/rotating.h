// The kernels around a key transform are written once, for host and device, as what happens to a run of 16
// values before and after the Hadamard rotation. A backend supplies only the rotation. Each kernel has:
//   grid()                   the runs that it visits
//   column(at)               what that run has in common with those of a group's other heads
//   load(at, column)         gives a run
//   store(at, column, run)   takes it back, rotated if the grid says so
#pragma once

#include "formats/transform.h"

namespace latens::transform {

struct RunAt {
  int64_t token;
  int head;
  bool second;  // whether it is of the second plane
  int first;    // its first channel there
};

// Rows of two planes, of which the first holds keys or queries unless it holds values alone.
struct Grid {
  int64_t tokens;
  int heads;
  int dims[2];
  bool rotates[2];
  int group = 1;
};

}  // namespace latens::transform
