// A GPU on the CPU. Each CUDA thread is a fiber, which runs until it waits for another.
#pragma once

#include <vector_types.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>

inline uint3 threadIdx;
inline uint3 blockIdx;
inline dim3 blockDim;
inline dim3 gridDim;

namespace emulator {

inline constexpr int kLanes = 32;

[[noreturn]] void fail(const char* what);

// Runs a cluster's `blocks` together, and the clusters in turn.
void run(dim3 grid, int threads, int shared_bytes, int blocks, const std::function<void()>& kernel);

inline int lane() { return static_cast<int>(threadIdx.x % kLanes); }
int warp_in_cluster();
int rank_in_cluster();

// It starts full of 0xFF, which is NaN in every format. Addresses outside it fail.
std::byte* shared_at(uint32_t address, int bytes, int rank = rank_in_cluster());
uint32_t shared_address(const void* pointer);

template <class T>
T* dynamic_shared() {
  return reinterpret_cast<T*>(shared_at(0, 0));
}

// Lets the other threads run until `word` changes. If none can run, that fails as a deadlock.
void wait_for_change(const uint64_t& word);
// Lets the other warps have a turn, for a thread that polls.
void pause();

// What a warp's lanes gave to one collective instruction. Lanes that have ended do not take part.
struct Exchange {
  struct alignas(16) Slot {
    std::byte bytes[32];
  };
  Slot slots[kLanes];
  uint32_t present;

  template <class T>
  [[nodiscard]] T of(int lane) const {
    T value;
    std::memcpy(&value, slots[lane].bytes, sizeof(T));
    return value;
  }
};
const Exchange& exchange(const void* value, int bytes);

template <class T>
const Exchange& exchange(const T& value) {
  static_assert(sizeof(T) <= sizeof(Exchange::Slot));
  return exchange(&value, sizeof(T));
}

// bar.sync and bar.arrive. `threads` of 0 means all that have not ended. Returns the OR of the votes.
bool barrier(int id, int threads, bool waits = true, bool vote = false);
void cluster_barrier();

// An asynchronous copy spoils its target at once, and lands only when someone waits for it.
void copy_async(uint32_t to, const void* from, int size, int bytes);
void commit_copies();
void land_copies(int pending_groups);

struct Mbarrier {
  uint64_t expected : 12;
  uint64_t pending : 12;
  int64_t bytes : 24;
  uint64_t phase : 1;
  uint64_t copies : 15;  // ever issued, so that a new one wakes those who wait

  void arrive(int more_bytes = 0);
  void settle();
  void hold_for_copies();
  bool has_passed(uint32_t parity);
};
void tma_load(uint32_t to, const void* from, int bytes, Mbarrier& done);
void tma_load(uint32_t to, const void* encoded, const int (&corner)[4], uint32_t barrier, int rank);
void forget_copies();

enum class Number : uint8_t { kBF16, kFP16, kE4M3 };

// The PTX ISA's matrix descriptor. `swizzle` is its span in bytes, or 0.
struct Descriptor {
  uint32_t address;
  int leading_bytes;
  int stride_bytes;
  int swizzle;
};

// Like a copy, it runs only when it is waited for. Without `a_registers`, A is in shared memory.
struct Wgmma {
  Number type;
  int columns;
  bool b_by_rows;
  bool fresh;
  Descriptor a;
  Descriptor b;
};
void issue(const Wgmma& wgmma, float* sums, const uint32_t* a_registers);
void commit_wgmmas();
void finish_wgmmas(int pending_groups);
void forget_wgmmas();
void mma(Number type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1);

inline uint32_t swizzled(uint32_t address, int span) {
  return span == 0 ? address : address ^ (address >> 3 & (span - 16));
}

}  // namespace emulator
