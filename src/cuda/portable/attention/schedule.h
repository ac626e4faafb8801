// The kernels before and after every GPU attention kernel. This header needs no CUDA.
#pragma once

#include <span>

#include "formats/widening.h"
#include "problems/attention/kv_major.h"
#include "problems/attention/planner.h"

namespace latens::portable {

// Whether a single call leaves its work list to a later one, and whether it finds an earlier one's.
enum class Reuse : uint8_t { kNever, kLeaves, kFinds };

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
  Reuse reuse = Reuse::kNever;

  // `request` is from 0 to `capacity`, inclusive.
  LATENS_HD void copy_lengths(const Step& step, int request) const {
    query_starts[request] = step.token_start(smaller(request, step.requests));
    kv_lens[request] = request < step.requests ? step.length_of(request) : 0;
  }

  // Copies the lengths, and returns whether the work list that is there was made for the same ones. A list
  // depends on the page table only if it has shared prefixes, so one that has is always made again.
  template <class Threads>
  [[nodiscard]] LATENS_HD bool finds_work_list(const Step& step, const Sharing& sharing) const {
    if (reuse == Reuse::kNever) return false;
    const bool found = reuse == Reuse::kFinds;
    bool stale = !found || (sharing.most_rows > 0 && sharing.work.shares[sharing.work.tiling.teams] > 0);
    for (int request = Threads::rank(); request <= step.requests; request += Threads::size()) {
      const int old_start = found ? query_starts[request] : 0;
      const int old_length = found ? kv_lens[request] : 0;
      copy_lengths(step, request);
      stale = stale || query_starts[request] != old_start || kv_lens[request] != old_length;
    }
    return !Threads::any(stale);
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

// These come before and after a KvMajorKernel. `problem` is the slice's.
void list_kv_major(const KvMajor& kv_major, Stream stream);
void merge_blocks(const Problem& problem, const KvMajor& kv_major, Stream stream);

// Merges each split unit's partial results, in a fixed order. Needed only if work.max_slices > 0.
void merge_splits(const Problem& problem, const WorkList& work, Stream stream);

}  // namespace latens::portable
