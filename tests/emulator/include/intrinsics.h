// What nvcc and the CUDA runtime give a kernel's source. It comes before each file.
#pragma once

#include <cuda.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <memory>
#include <utility>

#include "emulator.h"

#undef __shared__
#undef __forceinline__
#undef __grid_constant__
#undef __launch_bounds__
#define __shared__ static
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)
#define __builtin_assume(condition)

namespace emulator {

template <class T, class Combine>
T reduce(unsigned mask, T value, Combine combine) {
  const Exchange& lanes = exchange(value);
  for (int other = 0; other < kLanes; ++other) {
    if (other != lane() && (mask & lanes.present) >> other & 1) value = combine(value, lanes.of<T>(other));
  }
  return value;
}

template <class... Parameters, class... Arguments>
cudaError_t launch(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                   const Arguments&... arguments) {
  int cluster = 1;
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    if (config->attrs[i].id == cudaLaunchAttributeClusterDimension)
      cluster = config->attrs[i].val.clusterDim.x;
  }
  run(config->gridDim, config->blockDim.x, config->dynamicSmemBytes, cluster, [&] { kernel(arguments...); });
  return cudaSuccess;
}

// Its blocks wait for each other, so they run as one cluster.
template <class Job>
cudaError_t launch_together(void (*kernel)(Job), int blocks, int threads, void** arguments, int shared_bytes,
                            cudaStream_t /*stream*/) {
  run(blocks, threads, shared_bytes, blocks, [&] { kernel(*static_cast<Job*>(arguments[0])); });
  return cudaSuccess;
}

CUresult encode_tensor_map(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void*, const cuuint64_t*,
                           const cuuint64_t*, const cuuint32_t*, const cuuint32_t*, CUtensorMapInterleave,
                           CUtensorMapSwizzle, CUtensorMapL2promotion, CUtensorMapFloatOOBfill);

}  // namespace emulator

#define cudaLaunchKernelEx emulator::launch
#define cudaLaunchCooperativeKernel emulator::launch_together
#define cudaFuncSetAttribute(...) cudaSuccess
#define cudaGetDevice(device) (*(device) = 0, cudaSuccess)
#define cudaDeviceGetAttribute(value, attribute, device) (*(value) = 9, cudaSuccess)
#define cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, ...) (*(blocks) = 1, cudaSuccess)
#define cudaOccupancyMaxActiveClusters(clusters, ...) (*(clusters) = 1, cudaSuccess)
#define cudaMallocAsync(memory, bytes, stream) (*(memory) = std::malloc(bytes), cudaSuccess)
#define cudaFreeAsync(memory, stream) std::free(memory)
#define cudaMemsetAsync(memory, byte, bytes, stream) (std::memset(memory, byte, bytes), cudaSuccess)
#define cudaMemcpyAsync(to, from, bytes, ...) (std::memcpy(to, from, bytes), cudaSuccess)
#define cudaGetSymbolAddress(address, symbol) (*(address) = &(symbol), cudaSuccess)
#define cudaGetDriverEntryPointByVersion(name, found, ...) \
  (*(found) = reinterpret_cast<void*>(emulator::encode_tensor_map), cudaSuccess)

inline void __syncthreads() { emulator::barrier(0, 0); }
inline bool __syncthreads_or(bool vote) { return emulator::barrier(0, 0, true, vote); }
inline void __syncwarp(unsigned = ~0U) { emulator::exchange(0); }
inline void __nanosleep(unsigned) {}

template <class T>
T __shfl_sync(unsigned, T value, int from, int width = 32) {
  return emulator::exchange(value).template of<T>(emulator::lane() / width * width + (from & (width - 1)));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int = 32) {
  return __shfl_sync(mask, value, emulator::lane() ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, int by) {
  return __shfl_sync(mask, value, emulator::lane() - (emulator::lane() >= by ? by : 0));
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, int by) {
  return __shfl_sync(mask, value, emulator::lane() + (emulator::lane() + by < 32 ? by : 0));
}
inline unsigned __reduce_or_sync(unsigned mask, unsigned x) {
  return emulator::reduce(mask, x, std::bit_or{});
}
auto __reduce_add_sync(unsigned mask, auto x) { return emulator::reduce(mask, x, std::plus{}); }
auto __reduce_max_sync(unsigned mask, auto x) { return emulator::reduce(mask, x, std::ranges::max); }
auto __reduce_min_sync(unsigned mask, auto x) { return emulator::reduce(mask, x, std::ranges::min); }
inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return __reduce_or_sync(mask, unsigned{vote} << emulator::lane());
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return !__any_sync(mask, !vote); }

// prmt. Bit 3 of a selector asks for the byte's sign.
inline unsigned emulated_permute(unsigned low, unsigned high, unsigned selectors) {
  unsigned result = 0;
  for (int i = 0; i < 4; ++i, selectors >>= 4) {
    const auto byte = static_cast<int8_t>((uint64_t{high} << 32 | low) >> selectors % 8 * 8);
    result |= (((selectors & 8) != 0 ? byte >> 7 : byte) & 0xFFU) << 8 * i;
  }
  return result;
}
inline unsigned __byte_perm(unsigned a, unsigned b, unsigned how) {
  return emulated_permute(a, b, how & 0x7777);
}
inline unsigned __vmaxu2(unsigned a, unsigned b) {
  return std::max(a & 0xFFFF0000, b & 0xFFFF0000) | std::max(a & 0xFFFF, b & 0xFFFF);
}
inline int __vimax3_s32(int a, int b, int c) { return std::max({a, b, c}); }
inline int __dp4a(int a, int b, int sum) {
  for (int i = 0; i < 32; i += 8) sum += static_cast<int8_t>(a >> i) * static_cast<int8_t>(b >> i);
  return sum;
}
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline int __popc(unsigned x) { return std::popcount(x); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }
inline int __float2int_rn(float x) { return static_cast<int>(std::lrintf(x)); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline float __fadd_ru(float a, float b) {
  const float sum = a + b;
  return sum - a < b || sum - b < a ? std::nextafter(sum, INFINITY) : sum;
}
inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  const auto one = [](float x, float y, float z) { return __double2half(double{x} * y + z); };
  return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)};
}
#define __expf expf
#define __logf logf
#define __log2f log2f
#define __isGlobal(pointer) true
#define __ldca(pointer) (*(pointer))
#define __ldcg(pointer) (*(pointer))
#define __ldcs(pointer) (*(pointer))
#define __stcs(pointer, ...) (*(pointer) = __VA_ARGS__)
#define __stwb(pointer, ...) (*(pointer) = __VA_ARGS__)
using std::isfinite, std::isnan, std::max, std::min, std::signbit;

template <class T, class U>
T atomicAdd(T* to, U value) {
  return std::exchange(*to, *to + value);
}
template <class T, class U>
T atomicMax(T* to, U value) {
  return std::exchange(*to, std::max<T>(*to, value));
}
template <class T, class U>
T atomicMin(T* to, U value) {
  return std::exchange(*to, std::min<T>(*to, value));
}
inline unsigned atomicInc(unsigned* to, unsigned last) {
  return std::exchange(*to, *to >= last ? 0 : *to + 1);
}
