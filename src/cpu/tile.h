// A tile of keys: where they lie in the cache, and their rows in a form that can be multiplied.
#pragma once

#include "cpu/arithmetic.h"
#include "cpu/build.h"

namespace latens::cpu::LATENS_ISA {

// Rows are padded with zeros to a multiple of this, which is a whole number of vectors in any build.
inline constexpr int kRowPadding = 32;

LATENS_HD int padded(int dim) { return round_up(dim, kRowPadding); }

struct Tile {
  int first_key = 0;
  int count = 0;
  int pages[kTileKeys];
  int offsets[kTileKeys];

  void locate(const Problem& problem, int request, int begin, int end) {
    first_key = begin;
    count = std::max(0, end - begin);
    const int page_size = problem.cache.page_size;
    for (int key = 0, index = begin / page_size, offset = begin % page_size; key < count;
         ++index, offset = 0) {
      const int page = problem.page_of(request, index);
      for (; offset < page_size && key < count; ++offset, ++key) {
        pages[key] = page;
        offsets[key] = offset;
      }
    }
  }

  [[nodiscard]] LATENS_HD Place place(int key, int head) const { return {pages[key], offsets[key], head}; }
};

// Decodes whole vectors from the start of a row, and returns how many values they hold.
template <class Arithmetic>
LATENS_HD int decode_vectors(const Plane& plane, Place place, typename Arithmetic::Element* to) {
  constexpr int kWidth = kLanes * Arithmetic::kDepth;
  const std::byte* codes = codes_at(plane, place);
  const auto decode = [&](int begin, int end, auto vector_at) {
    for (; begin + kWidth <= end; begin += kWidth) store(to + begin, vector_at(int64_t{begin}));
    return begin;
  };
  switch (plane.format) {
    case Format::kBF16:
      return decode(0, plane.dim, [&](int64_t i) { return Arithmetic::bf16(codes + 2 * i); });
    case Format::kFP8:
      return decode(0, plane.dim, [&](int64_t i) { return Arithmetic::e4m3(codes + i); });
    case Format::kFP8Block: {
      int done = 0;
      for (int block = 0; done < plane.dim && done == block * plane.block; ++block) {
        const float scale = fp8_scale(plane, place, block);
        done = decode(done, done + plane.block,
                      [&](int64_t i) { return Arithmetic::scaled(Arithmetic::e4m3(codes + i), scale); });
      }
      return done;
    }
    case Format::kNVFP4: {
      // The copy tells the compiler that the stores below leave the plane as it is.
      const Plane fixed = plane;
      return decode(0, plane.dim, [&](int64_t i) {
        const auto block = static_cast<int>(static_cast<uint64_t>(i) / nvfp4::kBlock);
        return Arithmetic::nvfp4(codes + i / 2, [&](int next) {
          return load<uint8_t>(nvfp4_scale_at(fixed, place, block + next));
        });
      });
    }
    default:
      if constexpr (Arithmetic::kFormat == Format::kFP32) {
        if (plane.format == Format::kFP16) {
          return decode(0, plane.dim, [&](int64_t i) { return Arithmetic::fp16(codes + 2 * i); });
        }
        return decode(0, plane.dim, [&](int64_t i) { return load(codes + 4 * i); });
      }
      return 0;
  }
}

// One plane's rows for a tile and a KV head, without the global scale.
template <class Arithmetic>
struct TileRows {
  using Element = typename Arithmetic::Element;

  // Past the tile's count the last row repeats, so that loops need no tail and unused slots stay unread.
  const Element* at[kTileKeys];

  // Points into the cache where that will do, and else decodes the rows into `staging`.
  void load(const Plane& plane, const Tile& tile, int head, Element* staging, bool may_point) {
    const int dim = padded(plane.dim);
    may_point = may_point && plane.format == Arithmetic::kFormat && dim == plane.dim;
    for (int key = 0; key < tile.count; ++key, staging += dim) {
      const Place place = tile.place(key, head);
      if (may_point) {
        at[key] = reinterpret_cast<const Element*>(codes_at(plane, place));
        continue;
      }
      at[key] = staging;
      for (int first = decode_vectors<Arithmetic>(plane, place, staging) / kRun * kRun; first < dim;
           first += kRun) {
        store_run<typename Arithmetic::Number>(first < plane.dim ? decode_run(plane, place, first) : Run{},
                                               reinterpret_cast<std::byte*>(staging), first, kRun);
      }
    }
    for (int key = tile.count; key % 4 != 0; ++key) at[key] = at[key - 1];
  }

  // Whether Elements hold the tile's values exactly.
  static bool are_exact(const Plane& plane, const Tile& tile, int head) {
    if (plane.format != Format::kFP8Block) return true;
    for (int key = 0; key < tile.count; ++key) {
      for (int block = 0; block * plane.block < plane.dim; ++block) {
        if (!Arithmetic::scales_exactly(fp8_scale(plane, tile.place(key, head), block))) return false;
      }
    }
    return true;
  }
};

// Asks memory for the next tile a few rows at a time, while the present one is multiplied. Pages lie
// anywhere, so the processor cannot guess where to look.
class Prefetcher {
 public:
  // Spreads the rows of `heads` heads from `first_head` over `steps` steps.
  Prefetcher(const CacheView& cache, const Tile& tile, int first_head, int heads, int steps)
      : cache_(cache), tile_(tile), first_head_(first_head), heads_(heads), steps_(steps) {}

  LATENS_HD void step() {
    for (credit_ += tile_.count * heads_; credit_ > 0 && key_ < tile_.count; credit_ -= steps_) {
      const Place place = tile_.place(key_, first_head_ + head_);
      fetch(cache_.a, place);
      fetch(cache_.b, place);
      if (++head_ == heads_) {
        head_ = 0;
        ++key_;
      }
    }
  }

 private:
  LATENS_HD static void fetch(const Plane& plane, Place place) {
    constexpr int kLine = 64;
    constexpr int kBits[] = {16, 16, 32, 8, 8, 4};  // by Format
    const std::byte* codes = codes_at(plane, place);
    const int bytes = plane.dim * kBits[static_cast<int>(plane.format)] / 8;
    for (int line = 0; line < bytes; line += kLine) __builtin_prefetch(codes + line, 0, 2);
    if (plane.block > 0) __builtin_prefetch(plane.scales.at(place.page, place.offset, place.head), 0, 2);
  }

  const CacheView& cache_;
  const Tile& tile_;
  int first_head_;
  int heads_;
  int steps_;
  int credit_ = 0;
  int key_ = 0;
  int head_ = 0;
};

}  // namespace latens::cpu::LATENS_ISA
