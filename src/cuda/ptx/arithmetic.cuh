// ex2, mad, max.NaN, prmt and lop3, where C++ would not give them. Every supported GPU has these.
#pragma once

#include "core/common.h"

namespace latens::ptx {

__device__ __forceinline__ float exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Unlike fmaxf, it is NaN if either is.
__device__ __forceinline__ float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// a * b + c in one instruction. Written in C++, it is taken apart around the masks beside it.
__device__ __forceinline__ uint32_t multiply_add(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// __byte_perm, without the mask that it puts on a selector that is no constant.
__device__ __forceinline__ uint32_t permute(uint32_t low, uint32_t high, uint32_t selector) {
  uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

// The low or high two bytes of a word, each extended to 16 bits by its sign.
__device__ __forceinline__ uint32_t extend_bytes(uint32_t word, int half) {
  uint32_t result;
  asm("prmt.b32 %0, %1, 0, %2;" : "=r"(result) : "r"(word), "r"(half == 0 ? 0x9180 : 0xB3A2));
  return result;
}

// The bits of `a` where kMask has ones, and those of `b` elsewhere. In C++, later masks would take it apart.
template <uint32_t kMask>
__device__ __forceinline__ uint32_t select_bits(uint32_t a, uint32_t b) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xE4;" : "=r"(result) : "r"(a), "r"(b), "n"(kMask));
  return result;
}

}  // namespace latens::ptx
