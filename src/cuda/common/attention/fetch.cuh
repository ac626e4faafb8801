// What a producer warp does to bring rows of a paged cache into shared memory: by TMA where whole runs of
// them lie together, and row by row, with zeros for unused slots, where they do not. So those never reach a
// tensor core.
#pragma once

#include <bit>
#include <numeric>

#include "cuda/common/layout.cuh"
#include "cuda/common/tensor_map.cuh"
#include "cuda/ptx/cp_async.cuh"
#include "cuda/ptx/tma.cuh"
#include "problems/attention/problem.h"

namespace latens::common {

inline constexpr int kBoxElement = 8;  // in bytes

// A cache's TMA descriptors, which a kernel takes as a parameter, and how it is to use them.
struct TensorMaps {
  CUtensorMap maps[2];  // of planes a and b; an MLA record needs only the first
  int box_tokens;       // 1: a plain TMA copy for each row; 0: none, as that cannot swizzle
  bool end_to_end;      // whether a page's rows are
  ptx::Eviction eviction = ptx::Eviction::kNormal;
};

// TMA asks L2 for each row of a box by itself, and short rows straddle many lines. So where they lie end to
// end, one plain copy takes them all.
template <class Layout>
inline constexpr bool kJoinsRows =
    std::is_same_v<Layout, Linear<Layout::kRowBytes>> && Layout::kRowBytes < 320;

// Makes the TMA descriptor, or tensor map, of one plane.
template <class Layout>
CUtensorMap make_cache_tensor_map(const CacheView& cache, const Paged& rows, int box_tokens) {
  // An axis of one element may come with any stride.
  const auto axis = [](int size, int64_t stride, int box) { return Axis{size, size > 1 ? stride : 16, box}; };
  // A deep box is only for MLA, which has no use for the axis of heads.
  constexpr int kDepth = Layout::kDepth;
  Axis axes[] = {axis(cache.page_size, rows.token_stride, box_tokens),
                 kDepth > 1 ? Axis{kDepth, Layout::kSpan, kDepth} : axis(cache.heads, rows.head_stride, 1),
                 axis(cache.num_pages, rows.page_stride, 1)};
  if constexpr (kByLines<Layout>) std::swap(axes[0], axes[1]);
  return make_tensor_map(rows.data,
                         {Layout::kRowBytes / kDepth, Layout::kSpan, Layout::kSwizzled, kBoxElement}, axes);
}

// For a warp that fetches `rows` keys at a time. `read_once` says that no other block wants the same bytes.
template <class Layout, class ValueLayout = Layout>
TensorMaps make_tensor_maps(const Problem& problem, int rows, bool read_once) {
  const CacheView& cache = problem.cache;
  TensorMaps tma{};
  const int run = cache.unpaged ? rows : std::gcd(problem.runs.keys.value, rows);
  if ((run >= 8 || kByLines<Layout>) && cache.a.codes.data != nullptr) {
    tma.box_tokens = run;
    tma.end_to_end = !cache.unpaged && cache.a.codes.token_stride == Layout::kRowBytes;
    tma.maps[0] = make_cache_tensor_map<Layout>(cache, cache.a.codes, run);
    if (!cache.is_latent() && cache.b.dim > 0)
      tma.maps[1] = make_cache_tensor_map<ValueLayout>(cache, cache.b.codes, run);
  } else if (!Layout::kSwizzled) {
    tma.box_tokens = 1;
  }
  // Short rows may share a cache line with other heads, and other tokens may select the same keys.
  const bool owns_lines = Layout::kRowBytes >= 128 || (kJoinsRows<Layout> && tma.end_to_end);
  if (read_once && owns_lines && !problem.selected) tma.eviction = ptx::Eviction::kFirst;
  return tma;
}

// With TMA multicast, the part of the cluster's other block, which wants the same rows.
enum class Multicast : uint8_t { kNone, kSends, kReceives };

// One warp's fetch of kRows keys. Construct it early: that starts the reads of the page table.
template <int kRows>
class Fetch {
 public:
  __device__ explicit Fetch(const TensorMaps& tma) : tma_(&tma) {}
  __device__ Fetch(const Problem& problem, const TensorMaps& tma, const Item& item, int first_key)
      : tma_(&tma) {
    const KeyRange used{problem.first_used_key(item), item.key_end};
    by_tma_ = tma.box_tokens != 0 && used.holds(first_key, kRows);
    const int key_offset = problem.key_offset(item.request);
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const int key = first_key + row(i);
      const bool present = row(i) < kRows && used.holds(key);
      const Place place = present ? problem.place_of(item.request, key_offset + key) : Place{kAbsent, 0, 0};
      pages_[i] = place.page;
      offsets_[i] = place.offset;
    }
  }

  // For keys that all come by TMA, and whose places the caller has looked up. Each lane gives its row's.
  __device__ Fetch(const TensorMaps& tma, Place place) : tma_(&tma), by_tma_(true) {
    static_assert(kPasses == 1);
    pages_[0] = place.page;
    offsets_[0] = place.offset;
  }

  // `to` is the address of the first row.
  template <class Layout>
  __device__ void rows(uint32_t to, const Paged& from, int plane, int head, ptx::Barrier& done,
                       Multicast multicast = Multicast::kNone) const {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      if (!by_tma_) {
        gather<Layout>(to + Layout::at(32 * i, 0), from, head, i);
      } else if (!Layout::kSwizzled && ((kJoinsRows<Layout> && tma_->end_to_end) || tma_->box_tokens == 1)) {
        const std::byte* first = from.at(pages_[i], offsets_[i], head);
        const int run = kJoinsRows<Layout> ? tma_->box_tokens : 1;
        const int bytes = run * Layout::kRowBytes;
        if (row(i) < kRows && (row(i) & (run - 1)) == 0)
          ptx::tma_load_1d(to + Layout::at(row(i), 0), first, bytes, done, tma_->eviction);
      } else if (row(i) < kRows && (row(i) & (tma_->box_tokens - 1)) == 0 && multicast != Multicast::kSends) {
#pragma unroll
        for (int panel = 0; panel < Layout::kPanels; ++panel) {
          const uint32_t corner = to + (panel * Layout::kRows + row(i) * Layout::kDepth) * Layout::kSpan;
          const ptx::Box box =
              kByLines<Layout> ? ptx::Box{0, 0, offsets_[i], pages_[i]}
                               : ptx::Box{panel * Layout::kSpan / kBoxElement, offsets_[i], head, pages_[i]};
          if (multicast == Multicast::kNone) {
            ptx::tma_load(corner, &tma_->maps[plane], box, done, tma_->eviction);
          } else {
            ptx::tma_load_multicast(corner, &tma_->maps[plane], box, done, tma_->eviction);
          }
        }
      }
    }
  }

  // A row's block scales are too few bytes for a TMA copy.
  template <int kBytes>
  __device__ void scales(uint32_t to, const Paged& from, int head) const {
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      constexpr int kPiece = std::gcd(kBytes, 16);
      if (kRows < 16 && row(i) >= kRows) break;  // a tile of 16 has room for every lane's
      const std::byte* own = from.at(std::max(pages_[i], 0), offsets_[i], head);
#pragma unroll
      for (int byte = 0; byte < kBytes; byte += kPiece)
        ptx::copy_async_or_zero<kPiece>(to + row(i) * kBytes + byte, own + byte, pages_[i] != kAbsent);
    }
  }

  // The same for eight scales in ScaleOrder::kTokenQuads. They pass through registers, to be put in order.
  __device__ void interleaved_scales(uint2* to, const Paged& from, int head) const {
    uint2 quads[kPasses][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kPasses; ++i) {
      if (pages_[i / 4] == kAbsent) continue;
      const std::byte* part = from.at(pages_[i / 4], offsets_[i / 4] / 4 * 4 + i % 4, head);
      quads[i / 4][i % 4] = *reinterpret_cast<const uint2*>(part);
    }
#pragma unroll
    for (int i = 0; i < kPasses; ++i) {
      const auto two = [&](int part) {
        return __byte_perm(quads[i][part].x, quads[i][part].y, 0x40 + offsets_[i] % 4 * 0x11);
      };
      to[row(i)] = {__byte_perm(two(0), two(1), 0x5410), __byte_perm(two(2), two(3), 0x5410)};
    }
  }

  // The warp's one arrival. The phase ends when all that was asked for has landed.
  template <class Layout>
  __device__ void commit(ptx::Barrier& done, int planes, bool has_scales = false) const {
    const int row_bytes =
        tma_->box_tokens == 1 ? Layout::kRowBytes : Layout::kBytes / Layout::kRows;  // a box pads
    if (!by_tma_ || has_scales) done.hold_for_copies();
    __syncwarp();
    if (lane() == 0) done.arrive_expecting(by_tma_ ? planes * kRows * row_bytes : 0);
  }

 private:
  static constexpr int kPasses = ceil_div(kRows, 32);
  static constexpr int kAbsent = -1;

  __device__ static int lane() { return static_cast<int>(threadIdx.x % 32); }
  __device__ static int row(int pass) { return 32 * pass + lane(); }

  template <class Layout>
  __device__ void gather(uint32_t to, const Paged& from, int head, int pass) const {
    // That share a row: a cache line's worth.
    constexpr int kLanes = std::bit_ceil(std::min<unsigned>(Layout::kRowBytes / 16, 8));
    const int lane = ptx::fresh_lane();
    const int first_byte = lane % kLanes * 16;
    const auto own = reinterpret_cast<uintptr_t>(from.at(std::max(pages_[pass], 0), offsets_[pass], head));
    const uint32_t absent = __ballot_sync(~0U, pages_[pass] == kAbsent) >> lane / kLanes;
    constexpr int kUnroll = kRows == 16 ? 1 : 2;  // as their producers have registers
#pragma unroll kUnroll
    for (int first_row = 0; first_row < std::min(kRows, 32); first_row += 32 / kLanes) {
      const int row = first_row + lane / kLanes;
      const bool present = (absent >> first_row & 1) == 0;
      const auto* chunk = reinterpret_cast<const std::byte*>(__shfl_sync(~0U, own, row)) + first_byte;
      ptx::pin(chunk);  // or each copy would get an address of its own
      const uint32_t address = to + Layout::at(row, first_byte);
#pragma unroll
      for (int byte = 0; byte < Layout::kRowBytes; byte += 16 * kLanes) {
        if (byte + 16 * kLanes <= Layout::kRowBytes || byte + first_byte < Layout::kRowBytes) {
          ptx::copy_async_or_zero<16>(Layout::moved(address, 0, byte), chunk + byte, present);
        }
      }
    }
  }

  const TensorMaps* tma_;
  bool by_tma_ = false;
  int pages_[kPasses] = {};
  int offsets_[kPasses] = {};
};

}  // namespace latens::common
