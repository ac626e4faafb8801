// What the model keeps for each block of a rewritten kernel, and how it reports a broken rule.
#pragma once

#include <cstdint>
#include <cstdio>

#include "threads.h"

namespace tcgen05 {

inline constexpr int kLanes = 128;
inline constexpr int kColumns = 512;
inline constexpr int kMostWarps = 16;
inline constexpr unsigned kQueueDepth = 128;
inline constexpr unsigned kResidentBlocks = 160;  // any more wait for their turn
inline constexpr uint32_t kNaN = 0xFFFFFFFF;      // in every format that has one

// rewrite.py lists these in the same order.
// NOLINTBEGIN(performance-enum-size): it passes them as 32-bit arguments
enum class Kind : uint32_t { kF16, kF8, kFP4By16, kFP4By32, kCopy, kCommit };
enum class Access : uint32_t { k32x32b, k16x128b, k16x256b };
// NOLINTEND(performance-enum-size)

__device__ inline uint32_t column_of(uint32_t address) { return address & 0xFFFF; }
__device__ inline uint32_t lane_of(uint32_t address) { return address >> 16; }

// A bit for each eight columns of tensor memory.
using ColumnSet = uint64_t;

struct alignas(16) Operation {
  Kind kind;
  uint32_t to;           // in tensor memory; for a commit, its barrier
  uint32_t instruction;  // its descriptor; for a commit, the blocks that it signals, or 0 for its own
  bool accumulates;
  bool a_in_tensor_memory;
  uint64_t a;
  uint64_t b;
  uint32_t a_scales;
  uint32_t b_scales;
  ColumnSet reads;
  ColumnSet writes;
};

// A commit tracks one thread's operations, so nothing orders two warps' queues.
struct Warp {
  Operation queue[kQueueDepth];
  volatile unsigned retired;
  volatile unsigned issued;
  volatile uint32_t awaited;  // 2 * barrier + parity, while the warp is blocked
  unsigned issuing_lane;
  ColumnSet loading;  // since its last tcgen05.wait
  ColumnSet storing;
};

struct Block {
  uint32_t memory[kLanes][kColumns];
  Warp warps[kMostWarps];
  volatile ColumnSet allocated;
  volatile bool may_allocate;
  unsigned exits;  // these two count the kernel's own threads
  unsigned cluster_arrivals;
  volatile int orders;  // from the engine's first warp to the others
  unsigned taken;

  __device__ uint32_t* cell(uint32_t address, uint32_t lanes_on, uint32_t columns_on) {
    return &memory[lane_of(address) + lanes_on][column_of(address) + columns_on];
  }
};

__device__ Block blocks[kResidentBlocks];
__device__ unsigned failures;

extern __shared__ __align__(1024) uint32_t shared_words[];

__device__ inline unsigned lane() { return threadIdx.x % 32; }

// In a cluster, the bits above these name the block.
__device__ inline uint32_t local(uint32_t address) { return address & 0xFFFFFF; }

__device__ inline uint32_t shared_start() {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared_words));
}

__device__ inline uint32_t shared_bytes() {
  uint32_t bytes;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(bytes));
  return bytes;
}

// The first thread to fail reports, and its trap ends the kernel. Any others leave: a trap of theirs would
// cut it short, and if they waited it could be held up for ever where its warp reconverges.
template <class Report>
[[noreturn]] __device__ inline void stop(Report report) {
  if (atomicAdd(&failures, 1) == 0) {
    report();
    __trap();
  }
  asm volatile("exit;");
  __builtin_unreachable();
}

[[noreturn]] __device__ __noinline__ inline void fail(const char* what, uint32_t value) {
  stop([&] {
    printf("tcgen05 model: %s (0x%x), in block (%u, %u), warp %u\n", what, value, blockIdx.x, blockIdx.y,
           threadIdx.x / 32);
  });
}

__device__ inline void require(bool holds, const char* what, uint32_t value) {
  if (!holds) fail(what, value);
}

__device__ inline ColumnSet columns_from(uint32_t address, uint32_t count) {
  require(column_of(address) + count <= kColumns, "a column is past the end of tensor memory", address);
  const uint32_t first = column_of(address) / 8;
  const uint32_t last = (column_of(address) + count - 1) / 8;
  return ~ColumnSet{0} >> (63 - (last - first)) << first;
}

}  // namespace tcgen05
