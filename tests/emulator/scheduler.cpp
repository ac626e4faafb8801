// The fibers of a cluster's threads, and the barriers at which they wait.
#include <algorithm>
#include <bit>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <numeric>
#include <random>
#include <vector>

#include "emulator.h"

// Saves the registers that a callee must keep, and changes stacks. swapcontext would make two system calls.
extern "C" void latens_switch_stacks(void** from, void* to);
asm(R"(.text
latens_switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi); mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret)");

namespace emulator {
namespace {

constexpr std::size_t kStackBytes = 128 * 1024 + 320;  // no power of two, or all tops would share cache sets
constexpr int kSharedBytes = 228 * 1024;

struct Fiber {
  void* stack = nullptr;
  const uint64_t* awaited = nullptr;
  uint64_t seen = 0;
  bool ended = false;
};

struct Meeting {
  uint64_t generation = 0;
  int arrived = 0;
  bool votes[2] = {};

  void release() {
    arrived = 0;
    votes[++generation % 2] = false;
  }
};

struct Warp : Meeting {
  Exchange exchanges[2];  // a lane may give to the next while others still read the last
  uint32_t running = 0;
};

struct Block {
  alignas(1024) std::byte shared[kSharedBytes];
  Meeting barriers[16];
  int running = 0;
};

struct Cluster {
  std::vector<Fiber> fibers;
  std::vector<Warp> warps;
  std::vector<Block> blocks;
  Meeting barrier;
  int block_warps = 0;
  int shared_bytes = 0;
  int current = 0;
  uint64_t round = 0;
  void* scheduler = nullptr;
  const std::function<void()>* kernel = nullptr;
} cluster;

// Static shared memory is among this library's statics, which lie this near `cluster`.
constexpr uint32_t kStaticReach = 1 << 24;
std::byte* static_origin() { return reinterpret_cast<std::byte*>(&cluster) - 4 * kStaticReach; }

Warp& own_warp() { return cluster.warps[warp_in_cluster()]; }
Block& own_block() { return cluster.blocks[rank_in_cluster()]; }
void yield() { latens_switch_stacks(&cluster.fibers[cluster.current].stack, cluster.scheduler); }

bool meet(Meeting& meeting, int threads, bool waits, bool vote) {
  const int side = static_cast<int>(meeting.generation % 2);
  meeting.votes[side] |= vote;
  if (++meeting.arrived == threads) {
    meeting.release();
  } else if (waits) {
    wait_for_change(meeting.generation);
  }
  return meeting.votes[side];
}

void start_fiber() {
  (*cluster.kernel)();
  land_copies(0);
  Warp& warp = own_warp();
  warp.running &= ~(1U << lane());
  if (warp.arrived > 0 && warp.arrived == std::popcount(warp.running)) warp.release();
  Block& block = own_block();
  --block.running;
  if (block.running > 0 && block.barriers[0].arrived == block.running) block.barriers[0].release();
  cluster.fibers[cluster.current].ended = true;
  yield();
}

void reset(int blocks, int threads) {
  cluster.block_warps = (threads + kLanes - 1) / kLanes;
  cluster.fibers.assign(blocks * cluster.block_warps * kLanes, {.ended = true});
  static std::unique_ptr<std::byte[]> stacks;
  static std::size_t stack_count = 0;
  if (stack_count < cluster.fibers.size()) {
    stack_count = cluster.fibers.size();
    stacks = std::make_unique_for_overwrite<std::byte[]>(stack_count * kStackBytes);
  }
  cluster.warps.assign(blocks * cluster.block_warps, {});
  if (std::ssize(cluster.blocks) < blocks) cluster.blocks.resize(blocks);
  cluster.barrier = {};
  for (int rank = 0; rank < blocks; ++rank) {
    Block& block = cluster.blocks[rank];
    std::memset(block.shared, 0xFF, cluster.shared_bytes);
    std::ranges::fill(block.barriers, Meeting{});
    block.running = threads;
    for (int thread = 0; thread < threads; ++thread) {
      const int index = rank * cluster.block_warps * kLanes + thread;
      auto** top = reinterpret_cast<void**>(&stacks[0] + (index + 1) * kStackBytes);
      top[-2] = reinterpret_cast<void*>(start_fiber);
      cluster.fibers[index] = {.stack = static_cast<void*>(top - 8)};
      cluster.warps[index / kLanes].running |= 1U << index % kLanes;
    }
  }
  forget_copies();
  forget_wgmmas();
}

// Runs a warp for as long as it can, so that warps drift as far apart as their barriers allow.
bool run_warp(int warp, uint3 first_block) {
  blockIdx = {first_block.x + warp / cluster.block_warps, first_block.y, first_block.z};
  bool has_run = false;
  for (bool again = true; std::exchange(again, false);) {
    for (int lane = 0; lane < kLanes; ++lane) {
      Fiber& fiber = cluster.fibers[cluster.current = warp * kLanes + lane];
      if (fiber.ended || (fiber.awaited != nullptr && *fiber.awaited == fiber.seen)) continue;
      threadIdx = {static_cast<unsigned>(warp % cluster.block_warps * kLanes + lane), 0, 0};
      latens_switch_stacks(&cluster.scheduler, fiber.stack);
      has_run = again = true;
    }
  }
  return has_run;
}

void run_cluster(uint3 first_block) {
  static std::minstd_rand generator;
  std::vector<int> order(cluster.warps.size());
  std::iota(order.begin(), order.end(), 0);
  while (std::ranges::any_of(cluster.warps, [](const Warp& warp) { return warp.running != 0; })) {
    std::ranges::shuffle(order, generator);
    ++cluster.round;
    bool has_run = false;
    for (const int warp : order) has_run |= run_warp(warp, first_block);
    if (!has_run) fail("every thread waits for another");
  }
}

}  // namespace

void fail(const char* what) {
  std::fprintf(stderr, "emulator: %s, in thread %u of block %u\n", what, threadIdx.x, blockIdx.x);
  std::abort();
}

void run(dim3 grid, int threads, int shared_bytes, int blocks, const std::function<void()>& kernel) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  if (threads > 1024 || shared_bytes > kSharedBytes || grid.x % blocks != 0) fail("a launch is invalid");
  gridDim = grid;
  blockDim = threads;
  cluster.kernel = &kernel;
  cluster.shared_bytes = shared_bytes;
  for (unsigned i = 0; i < grid.x * grid.y * grid.z; i += blocks) {
    reset(blocks, threads);
    run_cluster({i % grid.x, i / grid.x % grid.y, i / grid.x / grid.y});
  }
}

int warp_in_cluster() { return cluster.current / kLanes; }
int rank_in_cluster() { return warp_in_cluster() / cluster.block_warps; }

std::byte* shared_at(uint32_t address, int bytes, int rank) {
  if (address > kSharedBytes + kStaticReach) return static_origin() + address;
  if (int64_t{address} + bytes > cluster.shared_bytes) fail("an address is outside shared memory");
  return cluster.blocks[rank].shared + address;
}

uint32_t shared_address(const void* pointer) {
  const uintptr_t address = static_cast<const std::byte*>(pointer) - own_block().shared;
  if (std::cmp_less_equal(address, cluster.shared_bytes)) return address;
  const uintptr_t other = static_cast<const std::byte*>(pointer) - static_origin();
  if (other - 3 * kStaticReach > 2 * kStaticReach) fail("a pointer is not to shared memory");
  return other;
}

void wait_for_change(const uint64_t& word) {
  Fiber& fiber = cluster.fibers[cluster.current];
  fiber.awaited = &word;
  fiber.seen = word;
  yield();
  fiber.awaited = nullptr;
}

void pause() { wait_for_change(cluster.round); }

const Exchange& exchange(const void* value, int bytes) {
  Warp& warp = own_warp();
  Exchange& given = warp.exchanges[warp.generation % 2];
  given.present = (warp.arrived == 0 ? 0 : given.present) | 1U << lane();
  std::memcpy(given.slots[lane()].bytes, value, bytes);
  meet(warp, std::popcount(warp.running), true, false);
  return given;
}

bool barrier(int id, int threads, bool waits, bool vote) {
  Block& block = own_block();
  exchange(id);  // a warp arrives as one
  return meet(block.barriers[id], threads > 0 ? threads : block.running, waits, vote);
}

void cluster_barrier() { meet(cluster.barrier, static_cast<int>(cluster.fibers.size()), true, false); }

}  // namespace emulator
