// The kernels before and after every GPU attention kernel. This header needs no CUDA.
#pragma once

#include <span>

#include "formats/widening.h"
#include "schedule/planner.h"
#include "schedule/problem.h"

namespace latens::portable {

// A copy of `step.requests` rows of a page table, made beside the planning. None where `to` is null.
struct TableCopy {
  PageTable from;
  int columns = 0;
  int* to = nullptr;
  int64_t to_stride = 0;
};

void plan(const Step& step, const PlannerScratch& scratch, const WorkList& work, const Sharing& sharing,
          const TableCopy& copy, Stream stream);

// Sends host values as kernel arguments, which a graph can capture and which need no synchronization.
void upload(std::span<const int> values, int* to, Stream stream);

void widen(const Widening& widening, Stream stream);

// Fills problem.tree.depths.
void measure_depths(const Problem& problem, const WorkList& work, const Request* requests, Stream stream);

// Merges each split unit's partial results, in a fixed order. Needed only if work.max_slices > 0.
void merge_splits(const Problem& problem, const WorkList& work, Stream stream);

}  // namespace latens::portable
