// How a tile's rows lie in shared memory so that the same 16 bytes of eight neighbours fall in different
// banks.
#pragma once

#include <algorithm>
#include <numeric>
#include <type_traits>

#include "cuda/ptx/wgmma.cuh"

namespace latens::common {

inline constexpr int kTileKeys = 64;

// A thread's place in wgmma's fragments: it holds rows 16 * warp + row (and + 8), columns 2 * quad (and + 1).
struct Thread {
  int warp;  // within the warpgroup
  int lane = static_cast<int>(threadIdx.x % 32);
  int row = lane / 4;
  int quad = lane % 4;
};

// Rows kSpan_ bytes apart, with no swizzle.
template <int kRowBytes_, int kSpan_ = kRowBytes_>
struct Linear {
  static constexpr int kRows = kTileKeys;
  static constexpr int kRowBytes = kRowBytes_;
  static constexpr bool kSwizzled = false;
  static constexpr int kSpan = kSpan_;  // the width of one TMA copy
  static constexpr int kPanels = 1;     // copies side by side
  static constexpr int kDepth = 1;      // spans side by side in one copy
  static constexpr int kBytes = kRows * kSpan;

  __device__ static uint32_t at(int row, int byte) { return row * kSpan + byte; }
  __device__ static uint32_t moved(uint32_t address, int rows, int bytes) {
    return address + at(rows, bytes);
  }
};

// Rows an odd number of 16-byte chunks apart.
template <int kRowBytes>
using Padded = Linear<kRowBytes, kRowBytes | 16>;

// Panels of up to 128 bytes, in the swizzle that TMA writes and wgmma reads.
template <int kRowBytes_, int kRows_ = kTileKeys>
struct Swizzled {
  static constexpr int kRows = kRows_;
  static constexpr int kRowBytes = kRowBytes_;
  static constexpr bool kSwizzled = true;
  static constexpr int kSpan = std::gcd(kRowBytes, 128);
  static constexpr int kPanels = kRowBytes / kSpan;
  static constexpr int kDepth = 1;
  static constexpr int kBytes = kRows * kRowBytes;

  __device__ static uint32_t at(int row, int byte) {
    const uint32_t start = row * kSpan;
    return moved(start | (start / 8 & (kSpan - 16)), 0, byte);
  }

  // `rows` is a multiple of 8, and `bytes` shares no bit with the byte at which `address` points.
  __device__ static uint32_t moved(uint32_t address, uint32_t rows, uint32_t bytes) {
    return (address ^ bytes % kSpan) + (bytes / kSpan * kRows + rows) * kSpan;
  }
};

// The same swizzle with the panels of each eight rows together, so that one TMA copy brings eight whole
// rows.
template <int kRowBytes_>
struct SwizzledByEights {
  static constexpr int kRows = kTileKeys;
  static constexpr int kRowBytes = kRowBytes_;
  static constexpr bool kSwizzled = true;
  static constexpr int kSpan = 128;
  static constexpr int kPanels = 1;
  static constexpr int kDepth = kRowBytes / kSpan;
  static constexpr int kBytes = kRows * kRowBytes;

  __device__ static uint32_t at(uint32_t row, int byte) {
    return moved(row % 8 * (kSpan + 16), row / 8 * 8, byte);
  }

  __device__ static uint32_t moved(uint32_t address, uint32_t rows, uint32_t bytes) {
    return (address ^ bytes % kSpan) + bytes / kSpan * 8 * kSpan + rows * kRowBytes;
  }
};

// Whole rows of an odd number of 128-byte lines, each line swizzled by its address. Padding would serve as
// well for the banks, but a copy whose lines straddle those of shared memory gets up to 3% less from DRAM.
template <int kRowBytes_>
struct SwizzledLines : SwizzledByEights<kRowBytes_> {
  static_assert(kRowBytes_ % 256 == 128);

  __device__ static uint32_t at(int row, int byte) { return swizzle(row * kRowBytes_ + byte); }

  __device__ static uint32_t moved(uint32_t address, uint32_t rows, uint32_t bytes) {
    return swizzle(swizzle(address) + bytes % 1024) + bytes / 1024 * 1024 + rows * kRowBytes_;
  }

  __device__ static uint32_t swizzle(uint32_t address) { return address ^ (address / 8 & 0x70); }
};

template <class Layout>
inline constexpr bool kByLines = std::is_same_v<Layout, SwizzledLines<Layout::kRowBytes>>;

// A wgmma operand that threads write: for each 8 columns, every row's 16 bytes in turn.
template <int kRows, int kColumns>
struct alignas(128) Operand {
  uint32_t pairs[kColumns / 8][kRows][4];

  // Columns 16 * step to 16 * step + 15.
  [[nodiscard]] __device__ ptx::Matrix columns(int step) const {
    return ptx::Matrix(ptx::shared_address(pairs), 16 * kRows, 128, false) + step * 32 * kRows;
  }
};

// A place in a ring of stages, and the parity of its mbarrier's phase. Leave out `kStages` for a ring whose
// size is not a constant.
template <int kStages = 0>
struct RingCursor {
  int stage = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    static_assert(kStages > 0);
    if (++stage == kStages) {
      stage = 0;
      phase ^= 1;
    }
  }

  __device__ void advance(int by, int stages) {
    stage += by;
    if (stage < stages) return;
    stage -= stages;
    phase ^= 1;
  }
};

// What one block may use on Hopper.
inline constexpr int kSharedBytes = 227 * 1024;

template <class Shared>
__device__ __forceinline__ Shared& shared_memory() {
  static_assert(sizeof(Shared) <= kSharedBytes);
  extern __shared__ __align__(1024) std::byte bytes[];
  return *reinterpret_cast<Shared*>(bytes);
}

}  // namespace latens::common
