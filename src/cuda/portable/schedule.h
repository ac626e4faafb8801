// The kernels before and after every GPU attention kernel. This header needs no CUDA.
#pragma once

#include <span>

#include "formats/widening.h"
#include "schedule/inversion.h"
#include "schedule/planner.h"

namespace latens::portable {

// A copy of `step.requests` rows of a page table, made beside the planning. None where `to` is null.
// The lengths and starts go with it, for selections, and requests that the step lacks get no tokens.
struct TableCopy {
  PageTable from;
  int columns = 0;
  int* to = nullptr;
  int64_t to_stride = 0;
  int capacity = 0;
  int* kv_lens = nullptr;
  int* query_starts = nullptr;

  // `request` is from 0 to `capacity`, inclusive.
  LATENS_HD void copy_lengths(const Step& step, int request) const {
    query_starts[request] = step.token_start(smaller(request, step.requests));
    kv_lens[request] = request < step.requests ? step.length_of(request) : 0;
  }
};

void plan(const Step& step, const PlannerScratch& scratch, const WorkList& work, const Sharing& sharing,
          const TableCopy& copy, Stream stream);

// Sends host values as kernel arguments, which a graph can capture and which need no synchronization.
void upload(std::span<const int> values, int* to, Stream stream);

void widen(const Widening& widening, Stream stream);

// Fills problem.tree.depths.
void measure_depths(const Problem& problem, const WorkList& work, const Request* requests, Stream stream);

void list_selected(const Problem& problem, const Selection& selection, const TokenBatch& batch,
                   Stream stream);

// These come before and after an InvertedKernel. `problem` is the slice's.
void invert(const Inversion& inversion, Stream stream);
void merge_visits(const Problem& problem, const Inversion& inversion, Stream stream);

// Merges each split unit's partial results, in a fixed order. Needed only if work.max_slices > 0.
void merge_splits(const Problem& problem, const WorkList& work, Stream stream);

}  // namespace latens::portable
