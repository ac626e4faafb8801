// tcgen05: Blackwell's tensor memory and its MMA. Each block uses its own, never a pair's.
//
// It has 128 lanes of 512 columns of 32 bits. A warp reaches only the quarter of the lanes that its number
// gives. An MMA leaves a quarter of its rows at the start of each quarter.
#pragma once

#include "cuda/ptx/mbarrier.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace latens::ptx {

inline constexpr int kTensorColumns = 512;
// Added to an address, the second 16 lanes of each quarter. An MMA of 64 rows may have its A and its result
// there.
inline constexpr uint32_t kUpperLanes = 16 << 16;

// An operand in shared memory. The PTX ISA's "Shared memory descriptor" gives the fields.
class SharedMatrix {
 public:
  // Rows of 128 swizzled bytes. If they run across K, a row's next 128 bytes are `panel_bytes` on.
  __device__ static SharedMatrix swizzled(const void* start, int panel_bytes = 16) {
    return {start, panel_bytes, 1024, 2};
  }

  // Eights of rows of 16 bytes, and the distances between them along K and across it.
  __device__ static SharedMatrix plain(const void* start, int along_k, int across_k) {
    return {start, along_k, across_k, 0};
  }

  [[nodiscard]] __device__ uint64_t at(int bytes) const {
    return uint64_t{high_} << 32 | (low_ + bytes / 16);
  }

 private:
  __device__ SharedMatrix(const void* start, int leading_bytes, int stride_bytes, uint32_t swizzle)
      : low_((shared_address(start) & 0x3FFFF) / 16 | leading_bytes / 16 << 16),
        high_(stride_bytes / 16 | 1U << 14 | swizzle << 29) {}

  uint32_t low_;
  uint32_t high_;
};

// What an MMA multiplies: m x K by n x K, where K spans 32 bytes. See the ISA's "Instruction descriptor".
struct MmaShape {
  int m;
  int n;
  bool a_transposed = false;
  bool b_transposed = false;

  [[nodiscard]] constexpr uint32_t bits(uint32_t type) const {
    return type << 7 | type << 10 | a_transposed << 15 | b_transposed << 16 | n / 8 << 17 | m / 16 << 24;
  }

  [[nodiscard]] constexpr uint32_t into_float32(DType type) const {
    return 1 << 4 | bits(type == DType::kBFloat16 ? 1 : 0);
  }
};

// One thread issues these. A is a SharedMatrix's descriptor, or eight columns of tensor memory.
__device__ __forceinline__ void mma(DType type, MmaShape shape, uint32_t to, uint64_t a, uint64_t b,
                                    bool add) {
  if (type == DType::kE4M3) {
    cccl::tcgen05_mma(cccl::kind_f8f6f4, cccl::cta_group_1, to, a, b, shape.into_float32(type), add);
  } else {
    cccl::tcgen05_mma(cccl::kind_f16, cccl::cta_group_1, to, a, b, shape.into_float32(type), add);
  }
}

__device__ __forceinline__ void mma(DType type, MmaShape shape, uint32_t to, uint32_t a, uint64_t b,
                                    bool add) {
  cccl::tcgen05_mma_tmem_a(cccl::kind_f16, cccl::cta_group_1, to, a, b, shape.into_float32(type), add);
}

// Four scales of each of 128 rows take four columns. 64 NVFP4 values use them all.
__device__ __forceinline__ void mma_nvfp4(MmaShape shape, uint32_t to, uint64_t a, uint64_t b,
                                          uint32_t a_scales, uint32_t b_scales, bool add) {
  cccl::tcgen05_mma_block_scale_vec_4x(cccl::kind_mxf4nvf4, cccl::cta_group_1, to, a, b, shape.bits(1),
                                       a_scales, b_scales, add);
}

// 64 MXFP4 values use the first or second `half` of them.
__device__ __forceinline__ void mma_mxfp4(MmaShape shape, uint32_t to, uint64_t a, uint64_t b,
                                          uint32_t a_scales, uint32_t b_scales, uint32_t half, bool add) {
  constexpr uint32_t kE8M0 = 1 << 23;
  cccl::tcgen05_mma_block_scale_vec_2x(cccl::kind_mxf4, cccl::cta_group_1, to, a, b,
                                       shape.bits(1) | kE8M0 | 2 * half << 4 | 2 * half << 29, a_scales,
                                       b_scales, add);
}

// Row r's four scales are word [r % 32][r / 32]. The thread's later MMAs wait for the copy by themselves.
__device__ __forceinline__ void copy_scales(uint32_t to, const uint32_t (&from)[32][4]) {
  cccl::tcgen05_cp_32x128b_warpx4(cccl::cta_group_1, to, SharedMatrix::plain(from, 0, 128).at(0));
}

// One arrival, when all that this thread has issued is done.
__device__ __forceinline__ void commit(Barrier& done) {
  cccl::tcgen05_commit(cccl::cta_group_1, &done.state);
}

// The same in both blocks of a cluster.
__device__ __forceinline__ void commit_to_pair(Barrier& done) {
  cccl::tcgen05_commit_multicast(cccl::cta_group_1, &done.state, 0b11);
}

// A barrier orders the use of tensor memory only between these two.
__device__ __forceinline__ void fence_before_sync() { cccl::tcgen05_fence_before_thread_sync(); }
__device__ __forceinline__ void fence_after_sync() { cccl::tcgen05_fence_after_thread_sync(); }

// The rest is for whole warps. Loads and stores are asynchronous and hold their registers meanwhile, so each
// of these waits for its own.

__device__ __forceinline__ void allocate_columns(uint32_t& first, uint32_t count) {
  cccl::tcgen05_alloc(cccl::cta_group_1, &first, count);
  cccl::tcgen05_relinquish_alloc_permit(cccl::cta_group_1);
}

__device__ __forceinline__ void free_columns(uint32_t first, uint32_t count) {
  cccl::tcgen05_dealloc(cccl::cta_group_1, first, count);
}

// The address of a column in a warp's own quarter, from its first lane or its 16th.
__device__ __forceinline__ uint32_t in_quarter(uint32_t column, int warp, int half = 0) {
  return column + (warp % 4 * 2 + half) * kUpperLanes;
}

// Each thread has a lane.
template <class T, size_t kCount>
__device__ __forceinline__ void load_lane(T (&to)[kCount], uint32_t address) {
  uint32_t words[kCount];
  cccl::tcgen05_ld_32x32b(words, address);
  cccl::tcgen05_wait_ld();
  memcpy(to, words, sizeof(words));
}

template <class T, size_t kCount>
__device__ __forceinline__ void store_lane(uint32_t address, const T (&from)[kCount]) {
  uint32_t words[kCount];
  memcpy(words, from, sizeof(words));
  cccl::tcgen05_st_32x32b(address, words);
  cccl::tcgen05_wait_st();
}

// 16 lanes, spread over the threads as the rows of mma.sync's accumulators are.
template <size_t kCount>
__device__ __forceinline__ void load_fragment(float (&to)[kCount], uint32_t address) {
  constexpr size_t kPiece = kCount & -kCount;  // one instruction takes a power of two
  uint32_t words[kCount / kPiece][kPiece];
#pragma unroll
  for (uint32_t i = 0; i < kCount / kPiece; ++i) cccl::tcgen05_ld_16x256b(words[i], address + 2 * kPiece * i);
  cccl::tcgen05_wait_ld();
  memcpy(to, words, sizeof(words));
}

template <size_t kCount>
__device__ __forceinline__ void store_fragment(uint32_t address, const uint32_t (&from)[kCount]) {
  cccl::tcgen05_st_16x256b(address, from);
  cccl::tcgen05_wait_st();
}

// 16 lanes, spread as the rows of mma.sync's operand A are.
template <size_t kCount>
__device__ __forceinline__ void store_operand(uint32_t address, const uint32_t (&from)[kCount]) {
  cccl::tcgen05_st_16x128b(address, from);
  cccl::tcgen05_wait_st();
}

}  // namespace latens::ptx
