// How a persistent worker walks the work list.
#pragma once

#include "cuda/ptx/load_store.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/warp.cuh"
#include "problems/attention/problem.h"

namespace latens::common {

__device__ __forceinline__ void start_kernel() {
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();
}

// A step mostly has no groups, and their kernel then leaves before it has set anything up.
__device__ __forceinline__ bool leaves_at_once(const Problem& problem, const WorkList& work) {
  if (problem.gathered == nullptr) return false;
  ptx::let_next_kernel_start();  // the requests' kernel, which waits in its turn
  ptx::wait_for_prior_kernel();
  return ptx::uniform(work.shares[work.tiling.teams]) == 0;
}

// One team member's part of an item.
struct Task {
  Item item;
  int index;  // of the item
  int kv_head;
  int row_begin;
  int row_end;
};

struct Member {
  int team;
  int kv_head;
  int first_row;  // within a unit
  int lead_row;   // that of the first member with which it must keep step, even where it has no rows itself

  // Members are numbered by team, KV head, then row tile.
  __device__ static Member numbered(int index, const Tiling& tiling, int heads) {
    const int first_row = index % tiling.row_tiles * tiling.tile_rows;
    return {index / tiling.row_tiles / heads, index / tiling.row_tiles % heads, first_row, first_row};
  }
};

// Between two layers a model's weights push the work list out of L2. In a short step each team has one item,
// so a warp asks for that many. There may be fewer, and a prefetch cannot fault.
__device__ __forceinline__ void prefetch_first_tasks(const WorkList& work) {
  const auto team = static_cast<int>(threadIdx.x % 32 * gridDim.x + blockIdx.x);
  if (team >= work.tiling.teams) return;
  ptx::prefetch_to_l2(work.shares + team);
  ptx::prefetch_to_l2(work.items + team);
}

// A team member's tasks, in order.
class Tasks {
 public:
  // An MLA kernel says that it has one KV head, and is spared the code for several.
  __device__ Tasks(const Problem& problem, const WorkList& work, Member member, bool one_head = false)
      : problem_(problem),
        work_(work),
        member_(member),
        one_head_(one_head),
        next_(ptx::uniform(work.shares[member.team])) {}

  // Reading a task again is cheaper than keeping it in registers.
  [[nodiscard]] __device__ Task at(int index) const {
    const Item item = one_head_ ? work_.items[index] : problem_.of_head(work_.items[index], member_.kv_head);
    return {item, index, member_.kv_head, item.row_begin + member_.first_row, problem_.row_end(item)};
  }

  __device__ bool next(Task& task) {
    for (const int end = ptx::uniform(work_.shares[member_.team + 1]); next_ < end;) {
      task = at(next_++);
      if (ptx::uniform(task.item.row_begin + member_.lead_row < task.row_end)) return true;
    }
    return false;
  }

 private:
  const Problem& problem_;
  const WorkList& work_;
  Member member_;
  bool one_head_;
  int next_;
};

}  // namespace latens::common
