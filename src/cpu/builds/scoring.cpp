// An indexer's scores, with attention's decoders and its product of queries and keys.
#include "cpu/products.h"
#include "cpu/selection.h"

namespace latens::cpu::LATENS_ISA {
namespace {

// `higher`, for vectors too.
// NOLINTNEXTLINE(misc-redundant-expression)
constexpr auto kHigher = [](auto a, auto b) { return a > b || a != a ? a : b; };

template <class Arithmetic>
class Scorer {
  using Element = typename Arithmetic::Element;

 public:
  Scorer(const Scoring& scoring, const ScoringTask& task, float* room)
      : scoring_(scoring),
        item_(task.item),
        kv_head_(task.kv_head),
        dim_(padded(scoring.cache.a.dim)),
        rows_(item_.row_end - item_.row_begin),
        staging_(reinterpret_cast<Element*>(room)),
        queries_(staging_ + kTileKeys * staged_stride(dim_)) {}

  void run() {
    load_queries();
    // fp8_block's scale covers a whole key, so it can wait until the product is made.
    Plane codes = scoring_.cache.a;
    if (codes.format == Format::kFP8Block) codes.format = Format::kFP8;
    Tile tiles[2];
    const auto locate = [&](Tile& tile, int key) {
      tile.locate(scoring_, item_.request, key, smaller(key + kTileKeys, item_.key_end));
    };
    locate(tiles[0], item_.key_begin);
    for (int turn = 0; tiles[turn].count > 0; turn ^= 1) {
      const Tile& tile = tiles[turn];
      locate(tiles[turn ^ 1], tile.first_key + kTileKeys);
      keys_.load(codes, tile, kv_head_, staging_, true);
      load_scales(tile);
      score(tile, tiles[turn ^ 1]);
    }
  }

 private:
  [[nodiscard]] QueryRow query_row(int row) const {
    return scoring_.query_row(item_, kv_head_, item_.row_begin + row);
  }

  void load_queries() {
    const int dim = scoring_.cache.a.dim;
    for (int row = 0; row < round_up(rows_, kBlockRows); ++row) {
      const auto [token, head] = query_row(smaller(row, rows_ - 1));
      auto* to = reinterpret_cast<std::byte*>(queries_ + int64_t{row} * dim_);
      for (int first = 0; first < dim_; first += kRun) {
        const Run values =
            first < dim ? load_run(scoring_.q.at(token, head), scoring_.q.dtype, first, dim) : Run{};
        store_run<typename Arithmetic::Number>(values, to, first, kRun);
      }
    }
  }

  void load_scales(const Tile& tile) {
    const Plane& plane = scoring_.cache.a;
    const float global = plane.global.of(kv_head_);
    for (int key = 0; key < tile.count; ++key) {
      scales_[key] =
          plane.format == Format::kFP8Block ? fp8_scale(plane, tile.place(key, kv_head_), 0) : global;
    }
  }

  void score(const Tile& tile, const Tile& next) {
    Prefetcher prefetcher(scoring_.cache, next, kv_head_, 1, ceil_div(tile.count, kBlockKeys));
    for (int first = 0; first < rows_; first += kBlockRows) {
      const int end = smaller(first + kBlockRows, rows_);
      const int count = smaller(tile.count, seen_by(end - 1, tile));
      for (int key = 0; key < count; key += kBlockKeys) {
        prefetcher.step();
        score_block<Arithmetic>(queries_ + int64_t{first} * dim_, dim_, keys_.at + key, dim_, 1.0F, false,
                                &products_[0][key]);
      }
      for (int row = first; row < end; ++row) {
        const int seen = smaller(tile.count, seen_by(row, tile));
        if (scoring_.sums_heads) {
          add_head(query_row(row), products_[row - first], tile.first_key, seen);
        } else {
          raise_blocks(query_row(row), products_[row - first], tile.first_key, seen);
        }
      }
    }
  }

  [[nodiscard]] int seen_by(int row, const Tile& tile) const {
    return scoring_.keys_of_row(item_, item_.row_begin + row) - tile.first_key;
  }

  void add_head(QueryRow row, const float* products, int first_key, int count) const {
    float* sums = scoring_.scores_of(row) + first_key;
    const float weight = scoring_.weight_of(row);
    const bool adds = row.head > 0;
    for (int key = 0; key < count; ++key) {
      const float product = products[key] * scales_[key];
      sums[key] = (adds ? sums[key] : 0.0F) + weight * (product < 0 ? 0.0F : product);
    }
  }

  void raise_blocks(QueryRow row, const float* products, int first_key, int count) const {
    float* scores = scoring_.scores_of(row);
    for (int key = 0; key < count;) {
      const auto [block, offset] = scoring_.block.divide(first_key + key);
      const int end = key + smaller(scoring_.block.value - offset, count - key);
      Floats lanes = splat(offset > 0 ? scores[block] : -kInfinity);
      for (; key + kLanes <= end; key += kLanes)
        lanes = kHigher(lanes, load(products + key) * load(scales_ + key));
      float largest = fold(lanes, kHigher);
      for (; key < end; ++key) largest = higher(largest, products[key] * scales_[key]);
      scores[block] = largest;
    }
  }

  const Scoring& scoring_;
  const Item& item_;
  int kv_head_;
  int dim_;
  int rows_;
  Element* staging_;
  Element* queries_;
  TileRows<Arithmetic> keys_;
  alignas(64) float scales_[kTileKeys]{};
  alignas(64) float products_[kBlockRows][kTileKeys]{};
};

int64_t room(const Scoring& scoring) {
  const int rows = smaller(scoring.tiling.tile_rows, scoring.slice_tokens() * scoring.group);
  const int dim = scoring.cache.a.dim;
  return int64_t{round_up(rows, kBlockRows)} * padded(dim) + kTileKeys * staged_stride(dim);
}

void score(const Scoring& scoring, const ScoringTask& task, float* room) {
  if (task.item.key_begin >= task.item.key_end) return;
#ifdef __AVX512BF16__
  if (scoring.q.dtype == DType::kBFloat16 && Bf16Formats::has(scoring.cache.format())) {
    return Scorer<PairArithmetic>(scoring, task, room).run();
  }
#endif
  Scorer<FloatArithmetic>(scoring, task, room).run();
}

}  // namespace
}  // namespace latens::cpu::LATENS_ISA

template <>
const latens::cpu::ScoringBuild&
latens::cpu::table_of<latens::cpu::ScoringBuild, latens::cpu::LATENS_ISA::kIsa>() {
  static constexpr ScoringBuild kBuild{LATENS_ISA::room, LATENS_ISA::score};
  return kBuild;
}
