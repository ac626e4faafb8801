// Reading a row's queries and writing its result.
#pragma once

#include "cuda/common/attention/tasks.cuh"
#include "cuda/common/pairs.cuh"
#include "cuda/ptx/cp_async.cuh"

namespace latens::common {

__device__ __forceinline__ bool is_aligned(const void* pointer, int bytes) {
  return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

// Reads runs of eight 16-bit values, kStride values apart, a Word at a time.
template <class Word, int kStride, int kRuns>
__device__ __forceinline__ void load_runs(uint32_t (&to)[kRuns][4], const std::byte* from) {
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    Word words[16 / sizeof(Word)];
#pragma unroll
    for (int j = 0; j < 16 / int{sizeof(Word)}; ++j)
      words[j] = reinterpret_cast<const Word*>(from + 2 * i * kStride)[j];
    memcpy(to[i], words, sizeof(words));
  }
}

// Copies 16 bytes to shared memory, or zeros: by cp.async where they are aligned.
__device__ __forceinline__ void copy_chunk(std::byte* to, const std::byte* from, bool present) {
  if (!present) {
    *reinterpret_cast<uint4*>(to) = {};
  } else if (is_aligned(from, 16)) {
    ptx::copy_async_or_zero<16>(ptx::shared_address(to), from, true);
  } else {
#pragma unroll 1
    for (int i = 0; i < 16; ++i) to[i] = from[i];
  }
}

// Quantized values are spread as they are dequantized: of 32 channels, pair j of octet i goes to place i of
// octet j. So a thread's outputs are runs of eight channels, not two. This gives the accumulator of one, in
// the first row.
template <Format kFormat>
__device__ constexpr int spread_accumulator(int run, int channel) {
  if (is_16_bit(kFormat)) return 4 * run + channel;
  return 16 * run +
         (kFormat == Format::kNVFP4 ? channel % 4 * 4 + channel / 4 : channel / 2 * 4 + channel % 2);
}

// The largest magnitude among BF16 values, as bits.
template <int kRuns>
__device__ __forceinline__ uint32_t largest_bf16(const uint32_t (&runs)[kRuns][4]) {
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i) largest = __vmaxu2(largest, runs[i / 4][i % 4] & 0x7FFF7FFF);
  const uint32_t bits = std::max(largest >> 16, largest & 0xFFFF);
  return bits < 0x7F80 ? bits : 0;  // a row with a NaN is lost anyway, and must not take others with it
}

// BF16 queries meet FP16 keys after a power of two brings their largest to the top of FP16's range.
__device__ __forceinline__ int fp16_headroom(uint32_t largest_bf16) {
  return std::min(14 + 127 - static_cast<int>(largest_bf16 >> 7), 64);
}

// Turns eight query values into FP16 pairs, paired as `dequantize` pairs eight of a key's.
template <Format kFormat>
__device__ __forceinline__ void match_keys(uint32_t (&run)[4], DType dtype, int headroom) {
  if (dtype == DType::kBFloat16) {
#pragma unroll
    for (uint32_t& pair : run) {
      const float2 values = unpack<DType::kBFloat16>(pair);
      pair = pack<DType::kFloat16>(values.x * power_of_two(headroom), values.y * power_of_two(headroom));
    }
  }
  if constexpr (kFormat == Format::kNVFP4) {
    const uint32_t from[4] = {run[0], run[1], run[2], run[3]};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      run[i] = __byte_perm(from[i / 2], from[i / 2 + 2], i % 2 == 0 ? 0x5410 : 0x7632);
  }
}

// An FP16 pair as the sum of two BF16 pairs, exactly, to meet fp8_block's BF16 RoPE.
__device__ __forceinline__ uint2 bf16_terms(uint32_t pair) {
  const float2 values = unpack<DType::kFloat16>(pair);
  const uint32_t high = pack<DType::kBFloat16>(values.x, values.y);
  const float2 rounded = unpack<DType::kBFloat16>(high);
  return {high, pack<DType::kBFloat16>(values.x - rounded.x, values.y - rounded.y)};
}

// Writes value(run, i) to channel first + run * stride + i of a row. With kAligned, a run is one store.
template <DType kType, bool kAligned, int kRuns, int kRun, class Value>
__device__ __forceinline__ void store_runs_as(std::byte* row, int first, int stride, Value value) {
  using T = std::conditional_t<kType == DType::kFloat32, float, uint16_t>;
  const auto convert = [](float x) {
    if constexpr (kType == DType::kBFloat16) {
      return __bfloat16_as_ushort(__float2bfloat16_rn(x));
    } else if constexpr (kType == DType::kFloat16) {
      return __half_as_ushort(__float2half_rn(x));
    } else {
      return x;
    }
  };
  T* start = reinterpret_cast<T*>(row) + first;
  if constexpr (kAligned) {
    struct alignas(std::min<size_t>(16, kRun * sizeof(T))) Run {
      T values[kRun];
    };
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      Run run;
#pragma unroll
      for (int j = 0; j < kRun; ++j) run.values[j] = convert(value(i, j));
      *reinterpret_cast<Run*>(start + i * stride) = run;
    }
  } else {
#pragma unroll
    for (int i = 0; i < kRuns * kRun; ++i) {
      // Volatile, or the compiler merges a caller's two branches into this slower one.
      static_cast<volatile T*>(start)[i / kRun * stride + i % kRun] = convert(value(i / kRun, i % kRun));
    }
  }
}

// Calls `store` with the type and alignment of runs of kRun values as template arguments. `offsets` has the
// bits of every address and stride in bytes that leads to a run's row.
template <int kRun, class Store>
__device__ __forceinline__ void with_output(DType dtype, uintptr_t offsets, Store store) {
  const auto as = [&]<DType kType>() {
    if (kRun == 1 || offsets % smaller(16, kRun * size_of(kType)) == 0)
      return store.template operator()<kType, true>();
    store.template operator()<kType, false>();
  };
  if (dtype == DType::kFloat32) {
    as.template operator()<DType::kFloat32>();
  } else if (dtype == DType::kBFloat16) {
    as.template operator()<DType::kBFloat16>();
  } else {
    as.template operator()<DType::kFloat16>();
  }
}

// The same for one row, whose type is known only at run time. `first` and `stride` are multiples of kRun.
template <int kRuns, int kRun, class Value>
__device__ __forceinline__ void store_runs(const Destination& to, int first, int stride, Value value) {
  with_output<kRun>(to.dtype, reinterpret_cast<uintptr_t>(to.out), [&]<DType kType, bool kAligned>() {
    store_runs_as<kType, kAligned, kRuns, kRun>(to.out, first, stride, value);
  });
}

}  // namespace latens::common
