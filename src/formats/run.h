// Runs of 16 values, the unit in which rows are encoded and decoded. A row's last run may be shorter.
#pragma once

#include "formats/numbers.h"

// Stands before a loop over a run. Left to itself, GCC unrolls such a loop and then fails to vectorize it.
#if defined(__CUDACC__) || defined(__clang__)
#define LATENS_LANES
#else
#define LATENS_LANES _Pragma("GCC unroll 1")
#endif

// And before one that must be unrolled, so that its indices are constants.
#if defined(__CUDA_ARCH__) || defined(__clang__)
#define LATENS_UNROLLED _Pragma("unroll")
#elif defined(__CUDACC__)
#define LATENS_UNROLLED
#else
#define LATENS_UNROLLED _Pragma("GCC unroll 16")
#endif

// And before one whose code must stay short on a GPU.
#ifdef __CUDA_ARCH__
#define LATENS_ROLLED _Pragma("unroll 1")
#else
#define LATENS_ROLLED
#endif

namespace latens {

inline constexpr int kRun = 16;

// Elements that move together, by vector instructions where their address allows.
template <class T, int kCount = kRun>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];

  // Reads `count` elements at any alignment. The rest are zero.
  LATENS_HD static Pack load(const std::byte* from, int count = kCount) {
    Pack pack{};
#ifdef __CUDA_ARCH__
    if (is_whole(from, count)) return *reinterpret_cast<const Pack*>(from);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) memcpy(&pack.at[i], from + i * sizeof(T), sizeof(T));
    }
#else
    if (count == kCount) {
      __builtin_memcpy(&pack, from, sizeof(Pack));
    } else {
      __builtin_memcpy(&pack, from, count * sizeof(T));
    }
#endif
    return pack;
  }

  LATENS_HD void store(std::byte* to, int count = kCount) const {
#ifdef __CUDA_ARCH__
    if (is_whole(to, count)) {
      *reinterpret_cast<Pack*>(to) = *this;
      return;
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < count) memcpy(to + i * sizeof(T), &at[i], sizeof(T));
    }
#else
    if (count == kCount) {
      __builtin_memcpy(to, this, sizeof(Pack));
    } else {
      __builtin_memcpy(to, this, count * sizeof(T));
    }
#endif
  }

  LATENS_HD static bool is_whole(const std::byte* address, int count) {
    return count == kCount && reinterpret_cast<std::uintptr_t>(address) % alignof(Pack) == 0;
  }
};

using Run = Pack<float>;

// How many values the run that starts at `first` has, in a row of `dim`.
LATENS_HD constexpr int run_length(int first, int dim) { return dim - first < kRun ? dim - first : kRun; }

// NaN is passed over.
LATENS_HD float largest_magnitude(const Run& values) {
  int largest = 0;  // magnitudes order as their bits do, and compilers vectorize an integer maximum
  LATENS_LANES
  for (const float value : values.at) {
    const int bits = is_nan(value) ? 0 : static_cast<int>(bits_of(magnitude_of(value)));
    largest = bits > largest ? bits : largest;
  }
  return float_of(largest);
}

// The bits of the largest magnitude. A NaN's are the largest of all.
template <int kCount>
LATENS_HD int largest_bits(const Pack<float, kCount>& values) {
  int largest = 0;
  LATENS_LANES
  for (const float value : values.at)
    largest = larger(largest, static_cast<int>(bits_of(magnitude_of(value))));
  return largest;
}

LATENS_HD Run operator*(Run values, float factor) {
  for (float& value : values.at) value *= factor;
  return values;
}

LATENS_HD Run operator/(Run values, float divisor) {
  if (divisor == 1.0F) return values;
  for (float& value : values.at) value /= divisor;
  return values;
}

LATENS_HD float dot(const Run& a, const Run& b) {
  float quarters[4] = {};  // which vectorize
  for (int i = 0; i < kRun; ++i) quarters[i % 4] += a.at[i] * b.at[i];
  return (quarters[0] + quarters[2]) + (quarters[1] + quarters[3]);
}

// Adds the second half to the first, until one value is left. Host, device and a warp's lanes can all keep
// that order.
template <int kCount>
LATENS_HD float tree_sum(const Pack<float, kCount>& values) {
  if constexpr (kCount == 1) {
    return values.at[0];
  } else {
    Pack<float, kCount / 2> sums;
    LATENS_UNROLLED
    for (int i = 0; i < kCount / 2; ++i) sums.at[i] = values.at[i] + values.at[i + kCount / 2];
    return tree_sum(sums);
  }
}

// Returns `sums` plus `values` times `factor`, with the same bits on host and device.
LATENS_HD Run add_scaled(Run sums, const Run& values, float factor) {
  LATENS_LANES
  for (int i = 0; i < kRun; ++i) sums.at[i] += rounded_product(values.at[i], factor);
  return sums;
}

// NaN stays.
template <int kCount>
LATENS_HD Pack<float, kCount> clamped(Pack<float, kCount> values, float bound) {
  LATENS_LANES
  for (float& value : values.at)
    value = magnitude_of(value) > bound ? float_of(bits_of(bound) | (bits_of(value) & 0x80000000U)) : value;
  return values;
}

template <class Number>
LATENS_HD Run load_run(const std::byte* row, int first, int count) {
  using Bits = typename Number::Bits;
  const auto codes = Pack<Bits>::load(row + first * sizeof(Bits), count);
  Run values;
  LATENS_LANES
  for (int i = 0; i < kRun; ++i) values.at[i] = Number::decode(codes.at[i]);
  return values;
}

template <class Number>
LATENS_HD void store_run(const Run& values, std::byte* row, int first, int count) {
  using Bits = typename Number::Bits;
  Pack<Bits> codes;
  LATENS_LANES
  for (int i = 0; i < kRun; ++i) codes.at[i] = Number::encode(values.at[i]);
  codes.store(row + first * sizeof(Bits), count);
}

// The same, for a row of `dim` in BF16, FP16 or float32.
LATENS_HD Run load_run(const std::byte* row, DType dtype, int first, int dim) {
  const int count = run_length(first, dim);
  if (dtype == DType::kBFloat16) return load_run<BF16>(row, first, count);
  if (dtype == DType::kFloat16) return load_run<FP16>(row, first, count);
  return load_run<FP32>(row, first, count);
}

LATENS_HD void store_run(const Run& values, std::byte* row, DType dtype, int first, int dim) {
  const int count = run_length(first, dim);
  if (dtype == DType::kBFloat16) {
    store_run<BF16>(values, row, first, count);
  } else if (dtype == DType::kFloat16) {
    store_run<FP16>(values, row, first, count);
  } else {
    store_run<FP32>(values, row, first, count);
  }
}

}  // namespace latens
