// TMA, the Tensor Memory Accelerator: cp.async.bulk and its tensor maps, from Hopper on.
#pragma once

#include "cuda/ptx/mbarrier.cuh"

namespace latens::ptx {

// Orders ordinary shared-memory accesses before those of the tensor cores and TMA.
__device__ __forceinline__ void fence_proxy_async() { cccl::fence_proxy_async(cccl::space_shared); }

// L2 eviction policies, as `createpolicy` encodes them.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

__device__ __forceinline__ void tma_load_1d(uint32_t to, const void* from, int bytes, Barrier& done,
                                            Eviction policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, "
      "[%3], %4;" ::"r"(to),
      "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

struct Box {
  int column;
  int token;
  int head;
  int page;
};

__device__ __forceinline__ void tma_load(uint32_t to, const void* map, Box box, Barrier& done,
                                         Eviction policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(map), "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.page), "r"(shared_address(&done)),
      "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// One read of L2 that lands in both blocks of a cluster, and on both of their barriers.
__device__ __forceinline__ void tma_load_multicast(uint32_t to, const void* map, Box box, Barrier& done,
                                                   Eviction policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(to),
      "l"(map), "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.page), "r"(shared_address(&done)),
      "h"(uint16_t{0b11}), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

__device__ __forceinline__ void tma_prefetch(const void* map, Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(map),
               "r"(box.column), "r"(box.token), "r"(box.head), "r"(box.page)
               : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

// Before the first use of a tensor map that is not a kernel's parameter.
__device__ __forceinline__ void acquire_tensor_map(const void* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

}  // namespace latens::ptx
