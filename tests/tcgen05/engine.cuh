// The warps that stand in for the tensor core. They run an operation at the latest legal moment: when a
// thread is blocked on the barrier of a commit that follows it. So a kernel that does not wait gets wrong
// values.
#pragma once

#include "tensor_core.cuh"

namespace tcgen05 {

__device__ inline bool has_passed(uint32_t barrier, uint32_t parity) {
  uint32_t passed;
  asm volatile(
      "{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
      : "=r"(passed)
      : "r"(barrier), "r"(parity)
      : "memory");
  return passed != 0;
}

class Engine {
 public:
  __device__ Engine(Block& block, unsigned kernel_threads)
      : block_(block), kernel_threads_(kernel_threads), warp_((threadIdx.x - kernel_threads) / 32) {}

  __device__ void run() {
    // Or a long kernel before this one would look like a deadlock.
    asm volatile("griddepcontrol.wait;" ::: "memory");
    for (unsigned cluster_barriers = 0;;) {
      if (warp_ == 0) block_.orders = next_orders(cluster_barriers);
      synchronize();
      const int orders = block_.orders;
      synchronize();
      if (orders == kLeave) break;
      if (orders == kJoinCluster) {
        asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
        ++cluster_barriers;
      } else {
        retire_one_commit(block_.warps[orders]);
      }
    }
    if (threadIdx.x != kernel_threads_) return;
    require(block_.allocated == 0, "the block ended without freeing its tensor memory",
            __popcll(block_.allocated) * 8);
    __threadfence();
    atomicExch(&block_.taken, 0);
  }

 private:
  // Any other order is the number of the warp whose queue is to advance.
  static constexpr int kLeave = -1;
  static constexpr int kJoinCluster = -2;
  // In polls, of about a microsecond each. A clock would also count the time that other processes have the
  // GPU.
  static constexpr int kPatience = 8;
  static constexpr int kDeadline = 1 << 18;

  __device__ static void synchronize() {
    asm volatile("barrier.sync 15, %0;" ::"n"(kEngineThreads) : "memory");
    __syncwarp();
  }

  __device__ static uint32_t in_this_block(uint32_t barrier) {
    return shared_start() - local(shared_start()) + barrier;
  }

  __device__ static unsigned count(const unsigned& counter) {
    return __shfl_sync(~0U, static_cast<const volatile unsigned&>(counter), 0);
  }

  // Each lane looks after one of the kernel's warps.
  [[nodiscard]] __device__ int next_orders(unsigned cluster_barriers) const {
    const Warp& mine = block_.warps[lane() % kMostWarps];
    for (int polls = 0; polls < kDeadline; ++polls) {
      const uint32_t awaited = mine.awaited;
      const unsigned retired = mine.retired;
      const unsigned issued = mine.issued;
      __threadfence_block();
      const bool blocked =
          lane() < kMostWarps && awaited != 0 && !has_passed(in_this_block(awaited / 2), awaited % 2);
      const unsigned waiters = __ballot_sync(~0U, blocked);
      for (unsigned busy = __ballot_sync(~0U, lane() < kMostWarps && retired != issued); busy != 0;
           busy &= busy - 1) {
        const int warp = __ffs(busy) - 1;
        const unsigned end = __shfl_sync(~0U, issued, warp);
        for (unsigned first = __shfl_sync(~0U, retired, warp); first < end; first += 32) {
          const Operation& operation = block_.warps[warp].queue[(first + lane()) % kQueueDepth];
          const bool commits = first + lane() < end && operation.kind == Kind::kCommit;
          const uint32_t barrier = operation.to;
          // Another block's waiters cannot be seen from here.
          bool wanted = operation.instruction != 0 && polls >= kPatience;
          for (unsigned rest = waiters; rest != 0; rest &= rest - 1)
            wanted |= __shfl_sync(~0U, awaited, __ffs(rest) - 1) / 2 == barrier;
          if (__any_sync(~0U, commits && wanted)) return warp;
        }
      }
      if (polls < kPatience) continue;
      if (count(block_.exits) == kernel_threads_) return kLeave;
      if (count(block_.cluster_arrivals) >= (cluster_barriers + 1) * kernel_threads_) return kJoinCluster;
    }
    report_deadlock();
  }

  [[noreturn]] __device__ void report_deadlock() const {
    stop([&] {
      printf("tcgen05 model: deadlock in block (%u, %u)\n", blockIdx.x, blockIdx.y);
#pragma unroll 1
      for (int warp = 0; warp < kMostWarps; ++warp) {
        const uint32_t awaited = block_.warps[warp].awaited;
        if (awaited == 0) continue;
        printf("  warp %d awaits parity %u of the barrier at byte %u\n", warp, awaited % 2,
               awaited / 2 - local(shared_start()));
      }
    });
  }

  __device__ void retire_one_commit(Warp& issuer) const {
    for (unsigned index = issuer.retired;; ++index) {
      const Operation& operation = issuer.queue[index % kQueueDepth];
      if (operation.kind != Kind::kCommit) {
#pragma unroll 1
        for (uint32_t quarter = warp_; quarter < 4; quarter += kEngineThreads / 32)
          execute(block_, operation, quarter);
        continue;
      }
      __threadfence();
      synchronize();
      if (threadIdx.x == kernel_threads_) {
        const Operation commit = operation;  // its place is about to be free
        issuer.retired = index + 1;
        __threadfence();
        signal(commit);
      }
      __syncwarp();
      return;
    }
  }

  __device__ static void signal(const Operation& commit) {
    const uint32_t barrier = in_this_block(commit.to);
    if (commit.instruction == 0)
      asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
    for (uint32_t ranks = commit.instruction; ranks != 0; ranks &= ranks - 1) {
      asm volatile(
          "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
          "  mbarrier.arrive.release.cluster.shared::cluster.b64 _, [twin]; }" ::"r"(barrier),
          "r"(__ffs(ranks) - 1)
          : "memory");
    }
  }

  Block& block_;
  unsigned kernel_threads_;
  unsigned warp_;
};

}  // namespace tcgen05
