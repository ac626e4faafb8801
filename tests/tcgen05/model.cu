// Blackwell's tensor-memory instructions, for Hopper. rewrite.py turns each into a call of one of these
// functions, whose first argument is the block's place in `blocks`. They check the rules and queue the work.
#include "engine.cuh"

namespace tcgen05 {

__device__ inline Warp& own_warp(Block& block) { return block.warps[threadIdx.x / 32]; }

__device__ inline void enqueue(Block& block, const Operation& operation) {
  Warp& warp = own_warp(block);
  const unsigned index = warp.issued;
  require(index == 0 || warp.issuing_lane == lane(), "several lanes of a warp issue MMAs or commits", lane());
  require(index - warp.retired < kQueueDepth, "not modelled: so many operations in flight", kQueueDepth);
  require(((operation.reads | operation.writes) & ~block.allocated) == 0,
          "an MMA or a copy uses columns that are not allocated", operation.to);
  __threadfence_block();
  ColumnSet loading = 0;
  ColumnSet storing = 0;
#pragma unroll 4
  for (const Warp& other : block.warps) {
    loading |= other.loading;
    storing |= other.storing;
  }
  require((loading & operation.writes) == 0, "an MMA overwrites columns before tcgen05.wait::ld",
          operation.to);
  require((storing & (operation.reads | operation.writes)) == 0,
          "an MMA uses columns before tcgen05.wait::st", operation.to);
  warp.issuing_lane = lane();
  warp.queue[index % kQueueDepth] = operation;
  __threadfence_block();
  warp.issued = index + 1;
}

// For a whole warp. Two lanes share the search of each queue.
__device__ inline void require_idle(const Block& block, ColumnSet columns, bool reads_count,
                                    uint32_t address) {
  require((columns & ~block.allocated) == 0, "a warp uses columns that are not allocated", address);
  const Warp& warp = block.warps[lane() / 2];
  const unsigned retired = warp.retired;
  const unsigned issued = warp.issued;
  __threadfence_block();
  ColumnSet busy = 0;
#pragma unroll 1
  for (unsigned index = retired + lane() % 2; index < issued; index += 2) {
    const Operation& operation = warp.queue[index % kQueueDepth];
    busy |= operation.writes | (reads_count ? operation.reads : 0);
  }
  require((busy & columns) == 0, "a warp touches columns that an MMA in flight still uses", address);
  __syncwarp();
}

extern "C" {

// Every thread starts here.
__device__ uint32_t tcgen05_enter(uint32_t kernel_threads) {
  if (threadIdx.x == 0) {
    require(blockDim.x == kernel_threads + kEngineThreads, "the launch is not of the kernel's bounds",
            blockDim.x);
    uint32_t place = blockIdx.x % kResidentBlocks;
    while (atomicCAS(&blocks[place].taken, 0, 1) != 0) place = (place + 1) % kResidentBlocks;
    __threadfence();
    Block& block = blocks[place];
#pragma unroll 1
    for (Warp& warp : block.warps) {
      warp.retired = 0;
      warp.issued = 0;
      warp.awaited = 0;
      warp.loading = 0;
      warp.storing = 0;
    }
    block.may_allocate = true;
    block.exits = block.cluster_arrivals = 0;
    __threadfence();
    shared_words[0] = place;
  }
  __syncthreads();
  const uint32_t place = shared_words[0];
  __syncthreads();
  for (uint32_t word = threadIdx.x; word < shared_bytes() / 4; word += blockDim.x) shared_words[word] = kNaN;
  asm volatile("fence.proxy.async;" ::: "memory");
  __syncthreads();
  return place;
}

// Where the added threads go next.
[[noreturn]] __device__ void tcgen05_engine(uint32_t place, uint32_t kernel_threads) {
  Engine(blocks[place], kernel_threads).run();
  asm volatile("exit;");
  __builtin_unreachable();
}

__device__ void tcgen05_exit(uint32_t place) {
  __threadfence_block();
  atomicAdd(&blocks[place].exits, 1);
}

// A cluster's barrier counts the engine's threads too, so they must learn of it.
__device__ void tcgen05_cluster_arrive(uint32_t place) { atomicAdd(&blocks[place].cluster_arrivals, 1); }

__device__ void tcgen05_await(uint32_t place, uint32_t barrier, uint32_t parity) {
  if (has_passed(barrier, parity)) return;
  Warp& warp = own_warp(blocks[place]);
  do {
    warp.awaited = 2 * local(barrier) + parity;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1, 20000; }" ::"r"(barrier),
        "r"(parity)
        : "memory");
  } while (!has_passed(barrier, parity));
  warp.awaited = 0;
}

// Columns come from the top, so that a kernel which assumes address 0 fails.
__device__ void tcgen05_alloc(uint32_t place, uint32_t result, uint32_t count) {
  Block& block = blocks[place];
  require(count >= 32 && count <= kColumns && __popc(count) == 1, "an allocation has an illegal size", count);
  require(block.may_allocate, "an allocation follows relinquish_alloc_permit", count);
  uint32_t first = kColumns - count;
  for (; (columns_from(first, count) & block.allocated) != 0; first -= count)
    require(first > 0, "an allocation would wait for ever", count);
  for (uint32_t i = 4 * lane(); i < kLanes * count; i += 4 * 32)
    __stcg(reinterpret_cast<uint4*>(&block.memory[i / count][first + i % count]),
           uint4{kNaN, kNaN, kNaN, kNaN});
  __syncwarp();
  if (lane() == 0) {
    block.allocated = block.allocated | columns_from(first, count);
    shared_words[(result - shared_start()) / 4] = first;
  }
  __threadfence();
  __syncwarp();
}

__device__ void tcgen05_relinquish_alloc_permit(uint32_t place) { blocks[place].may_allocate = false; }

__device__ void tcgen05_dealloc(uint32_t place, uint32_t address, uint32_t count) {
  Block& block = blocks[place];
  require_idle(block, columns_from(address, count), true, address);
  if (lane() == 0) block.allocated = block.allocated & ~columns_from(address, count);
  __syncwarp();
}

// For tcgen05.ld and st. Returns the cell of the thread's first register; rewrite.py writes the moves.
__device__ uint32_t* tcgen05_access(uint32_t place, uint32_t address, Access shape, uint32_t count,
                                    uint32_t stores) {
  Block& block = blocks[place];
  const uint32_t lanes = shape == Access::k32x32b ? 32 : 16;
  require(address == __shfl_sync(~0U, address, 0), "a warp's lanes give different addresses", address);
  require(lane_of(address) / 32 == threadIdx.x / 32 % 4 && lane_of(address) % lanes == 0,
          "a warp reaches outside its quarter of the lanes", address);
  require(column_of(address) % 4 == 0, "not modelled: a column that is no multiple of 4", address);
  const ColumnSet columns = columns_from(address, count);
  require_idle(block, columns, stores != 0, address);
  ColumnSet& open = stores != 0 ? own_warp(block).storing : own_warp(block).loading;
  if (lane() == 0) open |= columns;
  __syncwarp();
  if (shape == Access::k32x32b) return block.cell(address, lane(), 0);
  return block.cell(address, lane() / 4, lane() % 4 * (shape == Access::k16x256b ? 2 : 1));
}

__device__ void tcgen05_wait(uint32_t place, uint32_t stores) {
  Warp& warp = own_warp(blocks[place]);
  __syncwarp();
  (stores != 0 ? warp.storing : warp.loading) = 0;
  __threadfence();
  __syncwarp();
}

__device__ void tcgen05_mma(uint32_t place, Kind kind, uint32_t to, uint32_t a_in_tensor_memory, uint64_t a,
                            uint64_t b, uint32_t descriptor, uint32_t accumulates, uint32_t a_scales,
                            uint32_t b_scales) {
  // CUTLASS leaves a copy of the descriptor's scale ids in the top bits of these addresses.
  a_scales &= 0x3FFFFFFF;
  b_scales &= 0x3FFFFFFF;
  const Instruction instruction{descriptor};
  instruction.check(kind, a_in_tensor_memory != 0);
  SharedMatrix::check(b, instruction.n(), instruction.transposes(1));
  if (a_in_tensor_memory == 0) SharedMatrix::check(a, instruction.m(), instruction.transposes(0));
  const uint32_t a_address = a_in_tensor_memory != 0 ? static_cast<uint32_t>(a) : to;
  require(lane_of(to) == 0 || (lane_of(to) == 16 && instruction.m() == 64),
          "an MMA starts at an illegal lane", to);
  require(lane_of(a_address) == lane_of(to) && lane_of(a_scales | b_scales) == 0,
          "an MMA's operands start at the wrong lane", a_address);
  require((to | a_address | a_scales | b_scales) % 4 == 0, "not modelled: a column that is no multiple of 4",
          to);
  ColumnSet reads = a_in_tensor_memory != 0 ? columns_from(a_address, 8) : 0;
  if (kind == Kind::kFP4By16 || kind == Kind::kFP4By32)
    reads |= columns_from(a_scales, 4) | columns_from(b_scales, (instruction.n() + 31) / 32);
  enqueue(blocks[place], {kind, to, descriptor, accumulates != 0, a_in_tensor_memory != 0, a, b, a_scales,
                          b_scales, reads, columns_from(to, instruction.n())});
}

__device__ void tcgen05_cp(uint32_t place, uint32_t to, uint64_t from) {
  SharedMatrix::check(from, 32, false, 16);
  require(lane_of(to) == 0 && to % 4 == 0, "a copy starts past lane 0, or at an odd place", to);
  Operation copy{};
  copy.kind = Kind::kCopy;
  copy.to = to;
  copy.a = from;
  copy.writes = columns_from(to, 4);
  enqueue(blocks[place], copy);
}

__device__ void tcgen05_commit(uint32_t place, uint32_t barrier, uint32_t ranks) {
  Operation commit{};
  commit.kind = Kind::kCommit;
  commit.to = local(barrier);
  commit.instruction = ranks;
  enqueue(blocks[place], commit);
}

}  // extern "C"

}  // namespace tcgen05
