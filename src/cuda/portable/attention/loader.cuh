// Brings rows of any format, stride and alignment into shared memory, as 16-bit values that are exact.
// Global scales and fp8_block's scales are left out, to be applied in float32.
#pragma once

#include <algorithm>

#include "cuda/common/attention/dequantize.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/load_store.cuh"

namespace latens::portable {

using common::Chunk;

inline constexpr int kRowLanes = 8;  // threads that share a row: a cache line's worth of chunks
inline constexpr int kAbsent = -1;   // the page of a key that is past the end

// A row's columns in shared memory. mma takes 16 at a time, so a head of 72 is followed by 8 zeros.
LATENS_HD int padded(int dim) { return (dim + 15) & ~15; }

// Copies a row of 16-bit values with the threads that share it, or writes zeros and reads nothing.
__device__ __forceinline__ void copy_row(std::byte* to, const std::byte* from, int dim, bool present) {
  const int first = static_cast<int>(threadIdx.x % kRowLanes * sizeof(Chunk));
  constexpr int kStep = kRowLanes * sizeof(Chunk);
  if (first == 0 && padded(dim) != dim) *reinterpret_cast<Chunk*>(to + 2 * dim) = {};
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

// A block's loads of a tile of kKeys keys.
template <DType kType, int kKeys, int kThreads>
class Loader {
 public:
  // Starts to fill a plane's columns of a tile whose rows are `stride` bytes apart.
  __device__ static void load(const Plane& plane, const Place* places, std::byte* to, int stride) {
    if (!is_16_bit(plane.format)) return dequantize(plane, places, to, stride);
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

  // Only BF16 has the range for them, so such a cache takes no FP16 queries.
  __device__ static bool has_exponents(const Plane& plane) {
    return kType == DType::kBFloat16 && plane.format == Format::kMXFP8;
  }

  __device__ static void apply_exponent(uint8_t exponent, Chunk (&values)[2]) {
    using Exact = common::ExactDequantizer<kType>;
    const uint32_t factor = Exact::twice(mxfp8::decode_scale(exponent));
#pragma unroll
    for (int i = 0; i < kRun / 2; ++i)
      values[i / 4].at[i % 4] = Exact::product(values[i / 4].at[i % 4], factor);
  }

  __device__ static void dequantize(const Plane& plane, const Place* places, std::byte* to, int stride) {
    const int runs = plane.dim / kRun;
#pragma unroll 1
    for (int first_run = lane(); first_run < runs; first_run += kBatch / kKeysEach * kRowLanes) {
      const auto key_of = [&](int i) { return group() + i % kKeysEach * kGroups; };
      const auto run_of = [&](int i) { return first_run + i / kKeysEach * kRowLanes; };
      common::CodedRun coded[kBatch]{};
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Place place = places[key_of(i)];
        if (run_of(i) >= runs || place.page == kAbsent) continue;
        coded[i].load(plane, place, run_of(i));
        if (has_exponents(plane))
          coded[i].scale = static_cast<uint8_t>(*mxfp8_scale_at(plane, place, run_of(i) * kRun));
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (run_of(i) >= runs) continue;
        Chunk values[2];
        coded[i].dequantize<kType>(plane, values);
        if (has_exponents(plane)) apply_exponent(coded[i].scale, values);
        Chunk* run = reinterpret_cast<Chunk*>(to + key_of(i) * stride) + 2 * run_of(i);
        run[0] = values[0];
        run[1] = values[1];
      }
    }
  }
};

}  // namespace latens::portable
