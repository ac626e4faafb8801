// The few words that host and device code share.
#pragma once

#include <latens/tensor.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#ifdef __CUDACC__
#define LATENS_HD __host__ __device__ __forceinline__
#else
// Always inlined, so that no copy built for one CPU instruction set is linked into another.
#define LATENS_HD inline __attribute__((always_inline))
#endif

namespace latens {

using std::int64_t;
using std::uint16_t;
using std::uint32_t;
using std::uint64_t;
using std::uint8_t;

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

template <class T>
LATENS_HD constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

template <class T>
LATENS_HD constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

// Given a kernel's parameter, std::min and std::max can make nvcc choose between addresses, on the stack.
LATENS_HD constexpr int smaller(int a, int b) { return a < b ? a : b; }
LATENS_HD constexpr int larger(int a, int b) { return a < b ? b : a; }

// Anything that an int cannot hold would be cut short in silence.
template <class T>
concept WiderThanInt = std::is_floating_point_v<T> || sizeof(T) > sizeof(int);
template <class A, class B>
  requires WiderThanInt<A> || WiderThanInt<B>
int smaller(A, B) = delete;
template <class A, class B>
  requires WiderThanInt<A> || WiderThanInt<B>
int larger(A, B) = delete;

LATENS_HD constexpr int size_of(DType dtype) {
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kInt64 ? 8 : 1;
}

// A checked [tokens, heads, dim] tensor whose last axis is dense. Strides are in bytes.
struct Rows {
  std::byte* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] LATENS_HD std::byte* at(int64_t token, int head) const {
    return data + token * token_stride + head * head_stride;
  }

  // Every bit that the address of some row may have.
  [[nodiscard]] LATENS_HD uintptr_t address_bits() const {
    return reinterpret_cast<uintptr_t>(data) | token_stride | head_stride;
  }
};

}  // namespace latens
