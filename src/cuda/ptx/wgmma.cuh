// wgmma, and the other instructions that a warpgroup, four warps, runs together on Hopper.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace latens::ptx {

inline constexpr int kWarpgroup = 128;

__device__ __forceinline__ int warp_index() { return uniform(static_cast<int>(threadIdx.x) / 32); }

// True in one lane of a converged warp, and needs no register.
__device__ __forceinline__ bool elect_one() {
  int elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.s32 %0, 1, 0, p; }" : "=r"(elected));
  return elected != 0;
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// `id` is from 1 to 15, and is these warpgroups' own.
__device__ __forceinline__ void warpgroup_sync(int id, int warpgroups = 1) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(warpgroups * kWarpgroup) : "memory");
}

// Counts towards another warpgroup's `warpgroup_sync(id, 2)`, without waiting.
__device__ __forceinline__ void warpgroup_arrive(int id) {
  asm volatile("bar.arrive %0, 256;" ::"r"(id) : "memory");
}

__device__ __forceinline__ bool warpgroup_sync_any(int id, bool vote) {
  int any;
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %2, 0; bar.red.or.pred p, %1, 128, p; selp.s32 %0, 1, 0, p; }"
               : "=r"(any)
               : "r"(id), "r"(static_cast<int>(vote))
               : "memory");
  return any != 0;
}

__device__ __forceinline__ void store_matrices(uint32_t address, const uint32_t (&from)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
               : "memory");
}

template <int kCount>
__device__ __forceinline__ void store_matrices_transposed(uint32_t address, const uint32_t (&from)[kCount]) {
  if constexpr (kCount == 1) {
    asm volatile("stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0], {%1};" ::"r"(address), "r"(from[0])
                 : "memory");
  } else if constexpr (kCount == 2) {
    asm volatile("stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0], {%1, %2};" ::"r"(address),
                 "r"(from[0]), "r"(from[1])
                 : "memory");
  } else {
    static_assert(kCount == 4);
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
                 "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])
                 : "memory");
  }
}

// The low or high two E4M3 bytes of a word, as FP16.
__device__ __forceinline__ uint32_t e4m3_to_fp16(uint32_t word, int half) {
  uint32_t low;
  uint32_t high;
  asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
      "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
      : "=r"(low), "=r"(high)
      : "r"(word));
  return half == 0 ? low : high;
}

__device__ __forceinline__ uint32_t fp32_to_e4m3(const float (&values)[4]) {
  uint32_t word;
  asm("{ .reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;"
      "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3; mov.b32 %0, {low, high}; }"
      : "=r"(word)
      : "f"(values[0]), "f"(values[1]), "f"(values[2]), "f"(values[3]));
  return word;
}

// A wgmma operand in shared memory. The PTX ISA's "Matrix Descriptor Format" gives the fields. A
// swizzle spans 64 or 128 bytes.
// The offset is added beside the instruction: otherwise every sum is hoisted from the loop into a register.
struct Matrix {
  uint32_t low;
  uint32_t high;
  uint32_t offset = 0;

  __device__ Matrix(uint32_t address, int leading_bytes, int stride_bytes, bool swizzled, int span = 128)
      : low((address & 0x3FFFF) / 16 | leading_bytes / 16 << 16),
        high(stride_bytes / 16 | (swizzled ? 128U / span : 0) << 30) {}

  __device__ Matrix operator+(int bytes) const {
    Matrix moved = *this;
    moved.offset += bytes / 16;
    return moved;
  }

  // Where it is not swizzled. `row` is a multiple of 8, and need not be a constant.
  [[nodiscard]] __device__ Matrix from_row(int row) const {
    Matrix moved = *this;
    moved.low += row;
    return moved;
  }

  [[nodiscard]] __device__ uint64_t bits() const {
    uint64_t result;
    asm volatile("{ .reg .b32 low; add.u32 low, %1, %2; mov.b64 %0, {low, %3}; }"
                 : "=l"(result)
                 : "r"(low), "r"(offset), "r"(high));
    return result;
  }
};

// Stops the compiler from moving work on registers across a wgmma's fence or wait.
__device__ __forceinline__ void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
__device__ __forceinline__ void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }
__device__ __forceinline__ void pin(const std::byte*& value) { asm volatile("" : "+l"(value)); }

template <class T, int kCount>
__device__ __forceinline__ void pin(T (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i)
    pin(values[i]);  // NOLINT(modernize-loop-convert): a range is unrolled too late
}

__device__ __forceinline__ void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// clang-format off
#define LATENS_D4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define LATENS_D8(i) LATENS_D4(i), LATENS_D4((i) + 4)
#define LATENS_D16(i) LATENS_D8(i), LATENS_D8((i) + 8)
#define LATENS_D32(i) LATENS_D16(i), LATENS_D16((i) + 16)
#define LATENS_D64(i) LATENS_D32(i), LATENS_D32((i) + 32)
#define LATENS_D96(i) LATENS_D64(i), LATENS_D32((i) + 64)
#define LATENS_D128(i) LATENS_D64(i), LATENS_D64((i) + 64)
#define LATENS_LIST32 \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15" \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define LATENS_LIST64 LATENS_LIST32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define LATENS_LIST96 LATENS_LIST64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79" \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define LATENS_LIST128 LATENS_LIST96 \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define LATENS_TYPED(n, operands, transposes, ...)                                                       \
  if constexpr (kType == DType::kBFloat16) {                                                             \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.bf16.bf16 " operands transposes : __VA_ARGS__); \
  } else if constexpr (kType == DType::kFloat16) {                                                       \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 " operands transposes : __VA_ARGS__);   \
  } else {                                                                                               \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.f32.e4m3.e4m3 " operands ";" : __VA_ARGS__); \
  }
#define LATENS_WGMMA(n, count, operands, transposes, ...)                                  \
  if constexpr (kFresh) {                                                                  \
    LATENS_TYPED(n, operands ", 0, 1, 1", transposes, LATENS_D##count(0) : __VA_ARGS__) \
  } else {                                                                                 \
    LATENS_TYPED(n, operands ", 1, 1, 1", transposes, LATENS_D##count(0) : __VA_ARGS__) \
  }
#define LATENS_B "l"(b.bits()), "n"(int{kUntransposed})
#define LATENS_A_B "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), LATENS_B

// d[64, 2 * kCount] += a[64, 16] * b[2 * kCount, 16]^T, or * b[16, 2 * kCount], with `a` in registers. With
// kFresh it is `=`, though `d` stays an input so that ptxas keeps it in place.
// E4M3 has 32 in place of 16, and only the first form.
template <DType kType, bool kUntransposed = false, bool kFresh = false, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], const uint32_t (&a)[4], Matrix b) {
  if constexpr (kCount == 4) {
    LATENS_WGMMA(8, 4, "{%0, %1, %2, %3}, {%4, %5, %6, %7}, %8", ", %9;", LATENS_A_B)
  } else if constexpr (kCount == 8) {
    LATENS_WGMMA(16, 8, "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12", ", %13;", LATENS_A_B)
  } else if constexpr (kCount == 16) {
    LATENS_WGMMA(32, 16, "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15},"
                 "{%16, %17, %18, %19}, %20", ", %21;", LATENS_A_B)
  } else if constexpr (kCount == 32) {
    LATENS_WGMMA(64, 32, "{" LATENS_LIST32 "}, {%32, %33, %34, %35}, %36", ", %37;", LATENS_A_B)
  } else if constexpr (kCount == 64) {
    LATENS_WGMMA(128, 64, "{" LATENS_LIST64 "}, {%64, %65, %66, %67}, %68", ", %69;", LATENS_A_B)
  } else if constexpr (kCount == 96) {
    LATENS_WGMMA(192, 96, "{" LATENS_LIST96 "}, {%96, %97, %98, %99}, %100", ", %101;", LATENS_A_B)
  } else {
    static_assert(kCount == 128);
    LATENS_WGMMA(256, 128, "{" LATENS_LIST128 "}, {%128, %129, %130, %131}, %132", ", %133;", LATENS_A_B)
  }
}

// The same with `a` in shared memory.
template <DType kType, bool kUntransposed = false, bool kFresh = false, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], Matrix a, Matrix b) {
  if constexpr (kCount == 4) {
    LATENS_WGMMA(8, 4, "{%0, %1, %2, %3}, %4, %5", ", 0, %6;", "l"(a.bits()), LATENS_B)
  } else if constexpr (kCount == 8) {
    LATENS_WGMMA(16, 8, "{%0, %1, %2, %3, %4, %5, %6, %7}, %8, %9", ", 0, %10;", "l"(a.bits()), LATENS_B)
  } else if constexpr (kCount == 16) {
    LATENS_WGMMA(32, 16, "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17",
                 ", 0, %18;", "l"(a.bits()), LATENS_B)
  } else if constexpr (kCount == 32) {
    LATENS_WGMMA(64, 32, "{" LATENS_LIST32 "}, %32, %33", ", 0, %34;", "l"(a.bits()), LATENS_B)
  } else if constexpr (kCount == 64) {
    LATENS_WGMMA(128, 64, "{" LATENS_LIST64 "}, %64, %65", ", 0, %66;", "l"(a.bits()), LATENS_B)
  } else {
    static_assert(kCount == 128);
    LATENS_WGMMA(256, 128, "{" LATENS_LIST128 "}, %128, %129", ", 0, %130;", "l"(a.bits()), LATENS_B)
  }
}
// clang-format on

}  // namespace latens::ptx
