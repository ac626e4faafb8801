// A tile of keys: where they lie in the cache, and their rows in a form that can be multiplied.
#pragma once

#include "cpu/arithmetic.h"
#include "cpu/build.h"

namespace latens::cpu::LATENS_ISA {

// Rows are padded with zeros to a multiple of this, which is a whole number of vectors in any build.
inline constexpr int kRowPadding = 32;

LATENS_HD int padded(int dim) { return round_up(dim, kRowPadding); }

// Between staged rows. At a power of two they would evict each other from L1.
LATENS_HD int64_t staged_stride(int dim) { return padded(dim) + kRowPadding; }

// Those with vector code here. Any other is decoded by `read_run`, to float32.
using VectorFormats = Formats<Format::kBF16, Format::kFP16, Format::kFP32, Format::kFP8, Format::kFP8Block,
                              Format::kNVFP4, Format::kMXFP4>;
// Those whose values BF16 pairs can hold, where `TileRows::are_exact`.
using Bf16Formats = Formats<Format::kBF16, Format::kFP8, Format::kFP8Block, Format::kNVFP4>;

struct Tile {
  int first_key = 0;
  int count = 0;
  int pages[kTileKeys];
  int offsets[kTileKeys];

  void locate(const Problem& problem, int request, int begin, int end) {
    first_key = begin;
    count = std::max(0, end - begin);
    const int first = problem.key_offset(request) + begin;
    for (int key = 0; key < count; ++key) {
      const Place place = problem.place_of(request, first + key);
      pages[key] = place.page;
      offsets[key] = place.offset;
    }
  }

  [[nodiscard]] LATENS_HD Place place(int key, int head) const { return {pages[key], offsets[key], head}; }
};

// One plane's rows for a tile and a KV head, without the global scale.
template <class Arithmetic>
struct TileRows {
  using Element = typename Arithmetic::Element;
  using Stored = typename Arithmetic::Stored;
  static constexpr int kWidth = kLanes * Arithmetic::kDepth;

  // Past the tile's count the last row repeats, so that loops need no tail and unused slots stay unread.
  const Stored* at[kTileKeys];

  static bool can_point(const Plane& plane) {
    return plane.format == Arithmetic::kFormat && padded(plane.dim) == plane.dim;
  }

  // Points into the cache where that will do, and else decodes the rows into `staging`.
  void load(const Plane& plane, const Tile& tile, int head, Stored* staging, bool may_point) {
    const bool points = kWidens<Arithmetic> || (may_point && can_point(plane));
    for (int key = 0; key < tile.count; ++key) {
      at[key] = points ? reinterpret_cast<const Stored*>(codes_at(plane, tile.place(key, head)))
                       : staging + key * staged_stride(plane.dim);
    }
    for (int key = tile.count; key % 4 != 0; ++key) at[key] = at[key - 1];
    if constexpr (!kWidens<Arithmetic>) {
      if (!points) decode_rows(plane, tile, head, staging);
    }
  }

  static void decode_rows(const Plane& plane, const Tile& tile, int head, Element* staging) {
    const int dim = padded(plane.dim);
    const bool has_vectors = VectorFormats::has(plane.format);
    if (has_vectors) decode_vectors(plane, tile, head, staging);
    for (int first = has_vectors ? plane.dim / kRowPadding * kRowPadding : 0; first < dim; first += kRun) {
      for (int key = 0; key < tile.count; ++key) {
        const Run values = first < plane.dim ? read_run(plane, tile.place(key, head), first) : Run{};
        store_run<typename Arithmetic::Number>(
            values, reinterpret_cast<std::byte*>(staging + key * staged_stride(dim)), first, kRun);
      }
    }
  }

  // Leaves the end of a row that needs padding. `plane` is a copy, which the stores cannot be thought to
  // change.
  static void decode_vectors(const Plane plane, const Tile& tile, int head, Element* to) {
    const int64_t whole = plane.dim / kRowPadding * int64_t{kRowPadding};
    // `vector(place, codes, i)` decodes from value i of a row.
    const auto decode = [&](auto vector) __attribute__((always_inline)) {
      for (int key = 0; key < tile.count; ++key, to += staged_stride(plane.dim)) {
        const Place place = tile.place(key, head);
        const std::byte* codes = codes_at(plane, place);
        for (int64_t i = 0; i < whole; i += kWidth) store(to + i, vector(place, codes, i));
      }
    };
    const auto decode_nvfp4 = [&](ScaleOrder order) __attribute__((always_inline)) {
      Plane ordered = plane;
      ordered.order = order;
      decode([&](Place place, const std::byte* codes, uint64_t i) {
        return Arithmetic::nvfp4(codes + i / 2, [&](int next) {
          return static_cast<uint8_t>(*nvfp4_scale_at(ordered, place, i / nvfp4::kBlock + next));
        });
      });
    };
    if (plane.format == Format::kBF16) {
      decode([](Place, const std::byte* codes, int64_t i) { return Arithmetic::bf16(codes + 2 * i); });
    } else if (plane.format == Format::kFP8) {
      decode([](Place, const std::byte* codes, int64_t i) { return Arithmetic::e4m3(codes + i); });
    } else if (plane.format == Format::kFP8Block) {  // of MLA, as keys alone cannot be attended to
      decode([&](Place place, const std::byte* codes, uint64_t i) {
        return Arithmetic::scaled(Arithmetic::e4m3(codes + i),
                                  fp8_scale(plane, place, i / fp8_block::kMlaBlock));
      });
    } else if (plane.format == Format::kNVFP4) {
      // The usual orders get loops of their own, in which the order is a constant.
      if (plane.order == ScaleOrder::kPlain) return decode_nvfp4(ScaleOrder::kPlain);
      if (plane.order == ScaleOrder::kQuarters) return decode_nvfp4(ScaleOrder::kQuarters);
      decode_nvfp4(plane.order);
    } else if constexpr (Arithmetic::kFormat == Format::kFP32) {
      if (plane.format == Format::kMXFP4) {
        return decode([&](Place place, const std::byte* codes, int64_t i) {
          return Arithmetic::nvfp4(codes + i / 2, [](int /*block*/) { return mxfp4::kUnitScale; }) *
                 mxfp4_scale(plane, place, static_cast<int>(i));
        });
      }
      decode([&](Place, const std::byte* codes, int64_t i) {
        return plane.format == Format::kFP16 ? Arithmetic::fp16(codes + 2 * i)
                                             : LATENS_ISA::load(codes + 4 * i);
      });
    }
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

// Asks memory for the next tile a few lines at a time, while the present one is multiplied. Pages lie
// anywhere, so the processor cannot guess where to look.
class Prefetcher {
 public:
  // Spreads the rows of `heads` heads from `first_head` over `steps` steps.
  Prefetcher(const CacheView& cache, const Tile& tile, int first_head, int heads, int steps)
      : tile_(tile), first_head_(first_head), heads_(heads), steps_(steps) {
    for (const Plane* plane : {&cache.a, &cache.b}) {
      add(plane->codes, code_bytes(*plane));
      if (plane->block > 0) add(plane->scales, plane->dim / plane->block);
    }
  }

  LATENS_HD void step() {
    for (credit_ += lines_per_token_ * tile_.count; credit_ > 0; credit_ -= steps_) {
      if (next_ >= end_ && !advance()) return;
      __builtin_prefetch(next_, 0, 2);
      next_ += kLine;
    }
  }

 private:
  static constexpr int kLine = 64;

  // `count` stretches of `bytes` for each token, a head's stride apart.
  struct Stretches {
    const Paged* rows;
    int count;
    int64_t bytes;
  };

  void add(const Paged& rows, int bytes) {
    if (bytes == 0) return;
    const bool dense = rows.head_stride == bytes;
    const Stretches stretches{&rows, dense ? 1 : heads_, dense ? int64_t{bytes} * heads_ : bytes};
    lines_per_token_ += stretches.count * ceil_div<int64_t>(stretches.bytes, kLine);
    parts_[part_count_++] = stretches;
  }

  // Moves to the next stretch, in the order of addresses within a token.
  LATENS_HD bool advance() {
    if (key_ == tile_.count) return false;
    const Stretches& part = parts_[part_];
    next_ = part.rows->at(tile_.pages[key_], tile_.offsets[key_], first_head_ + head_);
    end_ = next_ + part.bytes;
    if (++head_ < part.count) return true;
    head_ = 0;
    if (++part_ < part_count_) return true;
    part_ = 0;
    ++key_;
    return true;
  }

  const Tile& tile_;
  int first_head_;
  int heads_;
  int steps_;
  Stretches parts_[4]{};
  int part_count_ = 0;
  int64_t lines_per_token_ = 0;

  int64_t credit_ = 0;
  int key_ = 0;
  int part_ = 0;
  int head_ = 0;
  const std::byte* next_ = nullptr;
  const std::byte* end_ = nullptr;
};

}  // namespace latens::cpu::LATENS_ISA
