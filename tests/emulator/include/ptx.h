// src/cuda/ptx/, on the emulator. The build puts this in the place of each header there.
#pragma once

#include "core/common.h"
#include "formats/numbers.h"

namespace latens::ptx {

using emulator::commit_copies, emulator::shared_address;

// Hints, fences and register budgets change no result here.
#define LATENS_IGNORED(name) \
  template <int = 0>         \
  void name(const auto&...) {}
LATENS_IGNORED(acquire_tensor_map)
LATENS_IGNORED(fence_proxy_async)
LATENS_IGNORED(grow_registers)
LATENS_IGNORED(let_next_kernel_start)
LATENS_IGNORED(pin)
LATENS_IGNORED(prefetch_tensor_map)
LATENS_IGNORED(prefetch_to_l2)
LATENS_IGNORED(release_shared_memory)
LATENS_IGNORED(shrink_registers)
LATENS_IGNORED(tma_prefetch_1d)
LATENS_IGNORED(wait_for_prior_kernel)
LATENS_IGNORED(wgmma_fence)

inline float exp2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float max_or_nan(float a, float b) { return std::isnan(a) || a > b ? a : b; }
inline uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) { return a * b + c; }
inline uint32_t permute(uint32_t a, uint32_t b, uint32_t how) { return emulated_permute(a, b, how); }
inline uint32_t extend_bytes(uint32_t word, int half) {
  return permute(word, 0, half == 0 ? 0x9180 : 0xB3A2);
}
template <uint32_t kMask>
uint32_t select_bits(uint32_t a, uint32_t b) {
  return (a & kMask) | (b & ~kMask);
}

struct FloatDivisor {
  explicit FloatDivisor(float divisor) : value(divisor) {}
  [[nodiscard]] float inverse() const { return 1 / value; }
  [[nodiscard]] float divide(float dividend) const { return dividend / value; }
  float value;
};

inline uint32_t e4m3_to_fp16(uint32_t word, int half) {
  const auto one = [&](int byte) {
    return std::bit_cast<uint16_t>(_Float16(E4M3::decode(word >> 8 * byte)));
  };
  return one(2 * half) | uint32_t{one(2 * half + 1)} << 16;
}

inline uint32_t fp32_to_e4m3(const float (&values)[4]) {
  uint32_t word = 0;
  for (int i = 0; i < 4; ++i) word |= uint32_t{E4M3::encode(values[i])} << 8 * i;
  return word;
}

inline constexpr int kWarpgroup = 128;
inline int fresh_lane() { return emulator::lane(); }
inline int fresh_thread() { return static_cast<int>(threadIdx.x); }
inline int uniform(int value) { return __shfl_sync(~0U, value, 0); }
inline int warp_index() { return uniform(fresh_thread() / 32); }
inline bool elect_one() { return uniform(0) == fresh_lane(); }
inline void warpgroup_sync(int id, int warpgroups = 1) { emulator::barrier(id, warpgroups * kWarpgroup); }
inline void warpgroup_arrive(int id) { emulator::barrier(id, 2 * kWarpgroup, false); }
inline bool warpgroup_sync_any(int id, bool vote) { return emulator::barrier(id, kWarpgroup, true, vote); }
inline void cluster_sync() { emulator::cluster_barrier(); }
inline void cluster_meet() { emulator::cluster_barrier(); }

template <class T>
T& in_block(const T& own, int rank) {
  return *reinterpret_cast<T*>(emulator::shared_at(shared_address(&own), sizeof(T), rank));
}
inline float4 load_from_block(const float4* own, int rank) { return in_block(*own, rank); }

inline void load_once(uint32_t (&to)[4], const void* from) { std::memcpy(to, from, sizeof(to)); }
inline void load_once_or_zero(uint32_t (&to)[4], const void* from, bool load) {
  load ? std::memcpy(to, from, 16) : std::memset(to, 0, 16);
}
template <class T>
void store_relaxed(T* to, std::type_identity_t<T> bits) {
  *to = bits;
}
auto load_relaxed(const auto* from) {
  emulator::pause();
  return *from;
}

template <int kBytes>
void copy_async_ahead(uint32_t to, const void* from, int size) {
  emulator::copy_async(to, from, size, kBytes);
}
template <int kBytes>
void copy_async_or_zero(uint32_t to, const void* from, bool copy) {
  copy_async_ahead<kBytes>(to, from, copy * kBytes);
}
template <int kPending>
void wait_for_copies() {
  emulator::land_copies(kPending);
}
inline void wait_for_async_copies() {
  commit_copies();
  wait_for_copies<0>();
}

struct Barrier : emulator::Mbarrier {
  void init(uint32_t arrivals) { *this = {{arrivals, arrivals}}; }
  void arrive_expecting(uint32_t more_bytes) { arrive(static_cast<int>(more_bytes)); }
  void arrive_in_block(uint32_t rank) { in_block(*this, static_cast<int>(rank)).arrive(); }
  bool passed(uint32_t parity) {
    if (!has_passed(parity)) emulator::pause();  // or a warp that polls would never let another run
    return has_passed(parity);
  }
  void wait(uint32_t parity) {
    while (!has_passed(parity)) emulator::wait_for_change(reinterpret_cast<const uint64_t&>(*this));
  }
};

enum class Eviction : uint64_t { kNormal, kFirst };

struct Box {
  int column;
  int token;
  int head;
  int page;
};

inline void tma_prefetch(const void*, Box) {}
inline void tma_load_1d(uint32_t to, const void* from, int bytes, Barrier& done, Eviction) {
  emulator::tma_load(to, from, bytes, done);
}
inline void tma_load(uint32_t to, const void* map, Box box, Barrier& done, Eviction,
                     int rank = emulator::rank_in_cluster()) {
  emulator::tma_load(to, map, {box.column, box.token, box.head, box.page}, shared_address(&done), rank);
}
inline void tma_load_multicast(uint32_t to, const void* map, Box box, Barrier& done, Eviction policy) {
  for (const int rank : {0, 1}) tma_load(to, map, box, done, policy, rank);
}

// Calls `move` with each half of a thread's registers and its element of ldmatrix's or stmatrix's matrices.
template <bool kTransposed, int kCount>
void for_elements(uint32_t address, const uint32_t (&words)[kCount], auto move) {
  const emulator::Exchange& rows = emulator::exchange(address);
  for (int i = 0; i < 2 * kCount; ++i) {
    const int row = fresh_lane() / 4;
    const int column = fresh_lane() % 4 * 2 + i % 2;
    const auto start = rows.of<uint32_t>(i / 2 * 8 + (kTransposed ? column : row));
    if (start % 16 != 0) emulator::fail("a matrix's row is not aligned");
    move(reinterpret_cast<uint16_t*>(const_cast<uint32_t*>(words))[i],
         reinterpret_cast<uint16_t*>(emulator::shared_at(start, 16))[kTransposed ? row : column]);
  }
  __syncwarp();
}

inline constexpr auto kLoad = [](uint16_t& held, const uint16_t& stored) { held = stored; };
inline constexpr auto kStore = [](const uint16_t& held, uint16_t& stored) { stored = held; };
inline void load_matrices(uint32_t (&to)[4], uint32_t address) { for_elements<false>(address, to, kLoad); }
inline void load_matrices_transposed(uint32_t (&to)[4], uint32_t address) {
  for_elements<true>(address, to, kLoad);
}
inline void store_matrices(uint32_t address, const uint32_t (&from)[4]) {
  for_elements<false>(address, from, kStore);
}
template <int kCount>
void store_matrices_transposed(uint32_t address, const uint32_t (&from)[kCount]) {
  for_elements<true>(address, from, kStore);
}

constexpr emulator::Number number_of(DType type) {
  using enum emulator::Number;
  return type == DType::kBFloat16 ? kBF16 : type == DType::kFloat16 ? kFP16 : kE4M3;
}

template <DType kType>
void mma_16x8x16(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  emulator::mma(number_of(kType), sums, a, b0, b1);
}

struct Matrix {
  uint32_t low;  // its address, in 16 bytes
  emulator::Descriptor layout;

  Matrix(uint32_t address, int leading_bytes, int stride_bytes, bool swizzled, int span = 128)
      : low(address / 16), layout{0, leading_bytes, stride_bytes, swizzled ? span : 0} {}

  Matrix operator+(int bytes) const { return from_row(bytes / 16); }
  [[nodiscard]] Matrix from_row(int row) const {
    Matrix moved = *this;
    moved.low += row;
    return moved;
  }
  operator emulator::Descriptor() const {
    return {16 * low, layout.leading_bytes, layout.stride_bytes, layout.swizzle};
  }
};

inline void wgmma_commit() { emulator::commit_wgmmas(); }
template <int kPending>
void wgmma_wait() {
  emulator::finish_wgmmas(kPending);
}

template <DType kType, bool kUntransposed = false, bool kFresh = false, int kCount>
void wgmma(float (&d)[kCount], const uint32_t (&a)[4], Matrix b) {
  emulator::issue({number_of(kType), 2 * kCount, kUntransposed, kFresh, {}, b}, d, a);
}

template <DType kType, bool kUntransposed = false, bool kFresh = false, int kCount>
void wgmma(float (&d)[kCount], Matrix a, Matrix b) {
  emulator::issue({number_of(kType), 2 * kCount, kUntransposed, kFresh, a, b}, d, nullptr);
}

}  // namespace latens::ptx
