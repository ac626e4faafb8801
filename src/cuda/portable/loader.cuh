// Brings rows of any format, stride and alignment into shared memory, as 16-bit values that are exact.
// Global scales and fp8_block's scales are left out, to be applied in float32.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/warp.cuh"
#include "cuda/tile/pairs.cuh"
#include "formats/plane.h"

namespace latens::portable {

using Chunk = Pack<uint32_t, 4>;

inline constexpr int kRowLanes = 8;  // threads that share a row: a cache line's worth of chunks
inline constexpr int kAbsent = -1;   // the page of a key that is past the end

// Copies a row of 16-bit values with the threads that share it, or writes zeros and reads nothing.
__device__ __forceinline__ void copy_row(std::byte* to, const std::byte* from, int dim, bool present) {
  const int first = static_cast<int>(threadIdx.x % kRowLanes * sizeof(Chunk));
  constexpr int kStep = kRowLanes * sizeof(Chunk);
  if (present && Chunk::is_whole(from, 4)) {
#pragma unroll 1
    for (int byte = first; byte < 2 * dim; byte += kStep) {
      ptx::copy_async_or_zero<sizeof(Chunk)>(ptx::shared_address(to + byte), from + byte, true);
    }
    return;
  }
#pragma unroll 1
  for (int byte = first; byte < 2 * dim; byte += kStep) {
    *reinterpret_cast<Chunk*>(to + byte) = present ? Chunk::load(from + byte) : Chunk{};
  }
}

// Decodes by moving a code's bits to the same places in a 16-bit float, and multiplying by the power of two
// between the two biases. Subnormals come out right too.
template <DType kType>
struct Expander {
  static constexpr int kMantissaBits = kType == DType::kBFloat16 ? 7 : 10;
  static constexpr int kBias = kType == DType::kBFloat16 ? 127 : 15;

  __device__ static uint32_t twice(float value) { return tile::pack<kType>(value, value); }

  __device__ static uint32_t product(uint32_t a, uint32_t b) {
    using Pair = std::conditional_t<kType == DType::kBFloat16, __nv_bfloat162, __half2>;
    const Pair pair = __hmul2(reinterpret_cast<const Pair&>(a), reinterpret_cast<const Pair&>(b));
    return reinterpret_cast<const uint32_t&>(pair);
  }

  // A NaN byte spoils its whole run, and so the same rows as it would alone.
  __device__ static void e4m3(const Chunk& codes, Chunk (&to)[2]) {
    uint32_t carries = 0;
    for (const uint32_t word : codes.at) carries |= (word & 0x7F7F7F7FU) + 0x01010101U;
    const uint32_t rebias = (carries & 0x80808080U) != 0 ? ~0U : twice(power_of_two(kBias - 7));
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const uint32_t high_bytes = __byte_perm(codes.at[i / 2], 0, i % 2 == 0 ? 0x1404 : 0x3424);
      const uint32_t moved = (high_bytes & 0x7F007F00U) >> (11 - kMantissaBits) | (high_bytes & 0x80008000U);
      to[i / 4].at[i % 4] = product(moved, rebias);
    }
  }

  __device__ static void nvfp4(const Chunk& codes, uint8_t scale, Chunk (&to)[2]) {
    const uint32_t rebias = twice(power_of_two(kBias - 1));
    const uint32_t factor = twice(E4M3::decode(scale));
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i) {
      const uint32_t nibbles = __byte_perm(codes.at[i / 4], 0, 0x4440 + i % 4) * 0x1001U;  // at bits 0 and 16
      const uint32_t moved = (nibbles & 0x00070007U) << (kMantissaBits - 1) | (nibbles & 0x00080008U) << 12;
      to[i / 4].at[i % 4] = product(product(moved, rebias), factor);
    }
  }
};

// A block's loads of a tile of kKeys keys.
template <DType kType, int kKeys, int kThreads>
class Loader {
 public:
  // Starts to fill a plane's columns of a tile whose rows are `stride` bytes apart.
  __device__ static void load(const Plane& plane, const Place* places, std::byte* to, int stride) {
    if (plane.format != Format::kBF16 && plane.format != Format::kFP16)
      return expand(plane, places, to, stride);
#pragma unroll 1
    for (int key = group(); key < kKeys; key += kGroups) {
      copy_row(to + key * stride, codes_at(plane, places[key]), plane.dim, places[key].page != kAbsent);
    }
  }

  // Shared memory has room for one tile only, so the next one waits in L2.
  __device__ static void prefetch(const Plane& plane, const Place* places) {
    constexpr int kFetchBytes = 64;
    const int bytes = code_bytes(plane);
#pragma unroll 1
    for (int key = group(); key < kKeys && places[key].page != kAbsent; key += kGroups) {
      const Place place = places[key];
#pragma unroll 1
      for (int byte = lane() * kFetchBytes; byte < bytes; byte += kRowLanes * kFetchBytes) {
        ptx::prefetch_to_l2(codes_at(plane, place) + byte);
      }
      if (plane.block > 0 && lane() == 0)
        ptx::prefetch_to_l2(plane.scales.at(place.page, place.offset, place.head));
    }
  }

 private:
  static constexpr int kGroups = kThreads / kRowLanes;
  static constexpr int kKeysEach = kKeys / kGroups;
  static constexpr int kBatch = 4;  // runs that a thread asks for before it waits for the first
  static_assert(kBatch % kKeysEach == 0);

  __device__ static int group() { return static_cast<int>(threadIdx.x / kRowLanes); }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % kRowLanes); }

  __device__ static void expand(const Plane& plane, const Place* places, std::byte* to, int stride) {
    const int runs = plane.dim / kRun;
    const bool is_nvfp4 = plane.format == Format::kNVFP4;
#pragma unroll 1
    for (int first_run = lane(); first_run < runs; first_run += kBatch / kKeysEach * kRowLanes) {
      const auto key_of = [&](int i) { return group() + i % kKeysEach * kGroups; };
      const auto run_of = [&](int i) { return first_run + i / kKeysEach * kRowLanes; };
      Chunk codes[kBatch]{};
      uint8_t scales[kBatch]{};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Place place = places[key_of(i)];
        if (run_of(i) >= runs || place.page == kAbsent) continue;
        if (is_nvfp4) {
          const auto words = Pack<uint32_t, 2>::load(codes_at(plane, place) + run_of(i) * (kRun / 2));
          codes[i] = {{words.at[0], words.at[1]}};
          scales[i] = static_cast<uint8_t>(*nvfp4_scale_at(plane, place, run_of(i)));
        } else {
          codes[i] = Chunk::load(codes_at(plane, place) + run_of(i) * kRun);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (run_of(i) >= runs) continue;
        Chunk values[2];
        if (is_nvfp4) {
          Expander<kType>::nvfp4(codes[i], scales[i], values);
        } else {
          Expander<kType>::e4m3(codes[i], values);
        }
        Chunk* run = reinterpret_cast<Chunk*>(to + key_of(i) * stride) + 2 * run_of(i);
        run[0] = values[0];
        run[1] = values[1];
      }
    }
  }
};

}  // namespace latens::portable
