// Runs one item of a work list, with an online softmax over tiles of keys.
#pragma once

#include <cmath>

#include "cpu/products.h"
#include "cpu/tile.h"

namespace latens::cpu::LATENS_ISA {

inline constexpr int kFewRows = 4 * kBlockRows;  // for more, staging a tile of keys pays

// An item is run in passes over its keys, each for as many rows and KV heads as fit on the stack.
template <class Arithmetic>
class Attention {
 public:
  // The large arrays are left as they are: a pass fills what it uses.
  Attention(const Problem& problem, const WorkList& work, const Item& item)
      : problem_(problem),
        cache_(problem.cache),
        work_(work),
        item_(item),
        rope_start_(padded(cache_.a.dim)),
        key_dim_(rope_start_ + (cache_.is_latent() ? padded(cache_.b.dim) : 0)),
        value_dim_(padded(cache_.value_dim())),
        fitting_rows_(std::min(kRoom / std::max(key_dim_, value_dim_) / 4 * 4, +kMaxRows)) {}

  // Returns false, with the item unfinished, if Arithmetic cannot hold the cache's values exactly.
  bool run() {
    const Item whole = item_;
    const int row_end = problem_.row_end(whole);
    const bool heads_differ = problem_.pages.lengths != nullptr;  // in their keys
    for (first_row_ = item_.row_begin; first_row_ < row_end; first_row_ += rows_) {
      rows_ = std::min(row_end - first_row_, fitting_rows_);
      block_rows_ = round_up(rows_, kBlockRows);
      woven_ = rows_ > kFewRows && block_rows_ % kWovenBlockRows == 0;
      for (first_head_ = 0; first_head_ < cache_.heads; first_head_ += heads_) {
        heads_ = heads_differ ? 1 : std::min(cache_.heads - first_head_, fitting_rows_ / block_rows_);
        item_ = problem_.of_head(whole, first_head_);
        start_pass();
        if (!sweep_keys()) return false;
        finish_pass();
      }
    }
    return true;
  }

 private:
  using Element = typename Arithmetic::Element;

  static constexpr int kRoom = 32 * 576;  // elements in each large array
  static constexpr int kMaxRows = 256;    // of all a pass's heads together
  static_assert(kRoom >= 4 * (kMaxDim + 2 * kRowPadding));

  struct Rescales {
    float own;
    float other;
  };

  struct Softmax {
    float running_max;
    float sum;
    float rounded_sum;  // of the probabilities as they were multiplied, so that they come to exactly 1

    // Adds the probabilities of other keys.
    Rescales absorb(const Softmax& other) {
      const float raised = kLarger(running_max, other.running_max);
      const auto rescale = [&](float from) { return from == raised ? 1.0F : expf(from - raised); };
      const float own = rescale(running_max);
      const float others = rescale(other.running_max);
      *this = {raised, sum * own + other.sum * others, rounded_sum * own + other.rounded_sum * others};
      return {own, others};
    }

    // Returns the factor that rescales the output.
    float add_sink(float logit) {
      if (logit == -kInfinity) return 1.0F;
      const float raised = kLarger(running_max, logit);
      const float rescale = expf(running_max - raised);
      const float prob = expf(logit - raised);
      *this = {raised, sum * rescale + prob, rounded_sum * rescale + prob};
      return rescale;
    }
  };

  [[nodiscard]] int64_t index_of(int head, int row) const { return int64_t{head} * block_rows_ + row; }

  [[nodiscard]] int scored_rows() const { return woven_ ? kWovenBlockRows : kBlockRows; }

  static void load_query(const Rows& from, QueryRow row, int dim, bool exists, Element* to) {
    for (int first = 0; first < padded(dim); first += kRun) {
      const Run values =
          exists && first < dim ? load_run(from.at(row.token, row.head), from.dtype, first, dim) : Run{};
      if constexpr (kWidens<Arithmetic>) {
        for (int i = 0; i < kRun; ++i)
          to[Arithmetic::position(first) + Arithmetic::position(i)] = values.at[i];
      } else {
        store_run<typename Arithmetic::Number>(values, reinterpret_cast<std::byte*>(to), first, kRun);
      }
    }
  }

  // Interleaves each kWovenRows queries, sixteen bytes at a time.
  void weave_queries() {
    const auto quads = static_cast<int>(key_dim_ * sizeof(Element) / sizeof(Quad));
    const auto* from = reinterpret_cast<const Quad*>(staging_);
    for (int64_t row = 0; row < index_of(heads_, 0); row += kWovenRows) {
      auto* to = reinterpret_cast<Quad*>(queries_ + row * key_dim_);
      __builtin_memcpy(staging_, to, quads * sizeof(Floats));
      for (int i = 0; i < quads * kWovenRows; ++i)
        store(to + i, load<Quad>(from + i % kWovenRows * quads + i / kWovenRows));
    }
  }

  void clear_sums() {
    for (int64_t row = 0; row < index_of(heads_, 0); ++row) softmax_[row] = {-kInfinity, 0.0F, 0.0F};
    __builtin_memset(out_, 0, index_of(heads_, 0) * value_dim_ * sizeof(float));
  }

  void start_pass() {
    for (int head = 0; head < heads_; ++head) {
      for (int row = 0; row < block_rows_; ++row) {
        const QueryRow source =
            problem_.source_row(item_, first_head_ + head, first_row_ + std::min(row, rows_ - 1));
        Element* query = queries_ + index_of(head, row) * key_dim_;
        load_query(problem_.q, source, cache_.a.dim, row < rows_, query);
        if (cache_.is_latent())
          load_query(problem_.q_rope, source, cache_.b.dim, row < rows_, query + rope_start_);
      }
    }
    if (woven_) weave_queries();
    clear_sums();
    // Rows that only fill a block skip the softmax.
    for (int row = rows_; row < block_rows_; ++row) {
      __builtin_memset(probs_[row], 0, sizeof(probs_[row]));
      rescales_[row] = 0.0F;
    }
  }

  bool sweep_keys() {
    const int key_end = problem_.visible(item_, first_row_ + rows_ - 1).end;
    // This tile and the next, with all the pass's heads, should leave most of L2 free.
    const bool wide_tokens = heads_ * (key_dim_ + value_dim_) > 1024 && !cache_.is_latent();
    const int tile_keys =
        std::min(fitting_rows_ * Arithmetic::kDepth, wide_tokens ? kTileKeys / 2 : kTileKeys);
    const int steps = heads_ * (block_rows_ / scored_rows() * (tile_keys / kBlockKeys) +
                                block_rows_ / kBlockRows * (tile_keys / kKeysPerPrefetch) *
                                    ceil_div(value_dim_, 4 * kLanes));
    const auto locate = [&](Tile& tile, int begin) {
      tile.locate(problem_, item_.request, begin, begin + std::min(tile_keys, key_end - begin));
    };
    Tile tiles[2];
    locate(tiles[0], problem_.visible(item_, first_row_).begin);
    int stretch_begin = tiles[0].first_key;
    bool has_flushed = false;
    for (int turn = 0; tiles[turn].count > 0; turn ^= 1) {
      const Tile& tile = tiles[turn];
      if (tile.first_key - stretch_begin >= kStretchKeys) {
        if (has_flushed) recall();
        flush();
        has_flushed = true;
        stretch_begin = tile.first_key;
      }
      locate(tiles[turn ^ 1], tile.first_key + tile.count);
      Prefetcher next(cache_, tiles[turn ^ 1], first_head_, heads_, steps);
      for (int head = 0; head < heads_; ++head) {
        if (!TileRows<Arithmetic>::are_exact(cache_.a, tile, first_head_ + head)) return false;
        attend_tile(tile, head, next);
      }
    }
    if (has_flushed) recall();
    return true;
  }

  void flush() {
    const int64_t rows = index_of(heads_, 0);
    __builtin_memcpy(flushed_out_, out_, rows * value_dim_ * sizeof(float));
    __builtin_memcpy(flushed_softmax_, softmax_, rows * sizeof(Softmax));
    clear_sums();
  }

  void recall() {
    for (int64_t row = 0; row < index_of(heads_, 0); ++row) {
      const auto [own, flushed] = softmax_[row].absorb(flushed_softmax_[row]);
      for (int64_t i = row * value_dim_; i < (row + 1) * value_dim_; ++i)
        out_[i] = out_[i] * own + flushed_out_[i] * flushed;
    }
  }

  void attend_tile(const Tile& tile, int head, Prefetcher& next) {
    // Heads' rows lie a power of two apart and evict each other from L1, so rows read often are copied.
    const bool may_point = cache_.is_latent() || rows_ <= kFewRows;
    const int kv_head = first_head_ + head;
    TileRows<Arithmetic> a;
    TileRows<Arithmetic> b;
    a.load(cache_.a, tile, kv_head, staging_, may_point);
    if (cache_.is_latent())
      b.load(cache_.b, tile, kv_head, staging_ + tile.count * staged_stride(rope_start_), may_point);
    score(tile, head, a, b, next);
    for (int row = 0; row < rows_; ++row) online_softmax(tile, kv_head, row, softmax_[index_of(head, row)]);
    if (!cache_.is_latent()) b.load(cache_.b, tile, kv_head, staging_, may_point);
    if (cache_.values != ValueChannels::kWholeKey)
      return add_values(tile, head, cache_.is_latent() ? a : b, 0, value_dim_, next);
    add_values(tile, head, a, 0, rope_start_, next);
    add_values(tile, head, b, rope_start_, value_dim_ - rope_start_, next);
  }

  template <class Stored>
  LATENS_HD void score_columns(const Element* queries, int64_t first, const Stored* const* keys, int dim,
                               float factor, float* scores) const {
    if constexpr (!kWidens<Arithmetic>) {
      if (woven_)
        return woven_score_block<Arithmetic>(queries + first * kWovenRows, key_dim_, keys, dim, factor,
                                             first > 0, scores);
    }
    score_block<Arithmetic>(queries + first, key_dim_, keys, dim, factor, first > 0, scores);
  }

  void score(const Tile& tile, int head, const TileRows<Arithmetic>& a, const TileRows<Arithmetic>& b,
             Prefetcher& next) {
    const int rope_dim = key_dim_ - rope_start_;
    const float scale = problem_.score_scale(first_head_ + head);
    const float factor = scale * cache_.a.global.of(first_head_ + head);
    const float rope_factor = rope_dim > 0 ? scale * cache_.b.global.of(first_head_ + head) : 0.0F;
    for (int key = 0; key < tile.count; key += kBlockKeys) {
      for (int row = 0; row < block_rows_; row += scored_rows()) {
        const Element* queries = queries_ + index_of(head, row) * key_dim_;
        float* scores = &scores_[row][key];
        next.step();
        score_columns(queries, 0, a.at + key, rope_start_, factor, scores);
        if (rope_dim > 0) score_columns(queries, rope_start_, b.at + key, rope_dim, rope_factor, scores);
      }
    }
  }

  // Also hides the lanes past the tile's keys, up to `end`.
  void cap_and_mask(const Tile& tile, int kv_head, int row, float* scores, int end) const {
    const float offset = problem_.score_offset(item_, kv_head, row);
    for (int key = 0; problem_.softcap > 0 && key < tile.count; key += kLanes) {
      store(scores + key, tanh((load(scores + key) + offset) * problem_.inverse_softcap) * problem_.softcap);
    }
    const auto in_tile = [&](int key) { return std::clamp(key - tile.first_key, 0, tile.count); };
    const KeyRange visible = problem_.visible(item_, row);
    for (int key = 0; key < in_tile(visible.begin); ++key) scores[key] = -kInfinity;
    for (int key = in_tile(visible.end); key < end; ++key) scores[key] = -kInfinity;
    if (!problem_.has_tree()) return;
    const KeyRange plain = problem_.seen_by_all(item_, row, row + 1);
    for (int key = tile.first_key; key < tile.first_key + tile.count; ++key) {
      if (!plain.holds(key) && !problem_.sees(item_, row, key)) scores[key - tile.first_key] = -kInfinity;
    }
  }

  // Turns a row's scores into probabilities, and finds the factor that rescales its earlier output.
  void online_softmax(const Tile& tile, int kv_head, int row, Softmax& softmax) {
    float* scores = scores_[row];
    const int end = round_up(tile.count, +kLanes);
    cap_and_mask(tile, kv_head, first_row_ + row, scores, end);

    Floats lane_maxes = splat(softmax.running_max);
    for (int key = 0; key < end; key += kLanes) lane_maxes = kLarger(load(scores + key), lane_maxes);
    const float running_max = fold(lane_maxes, kLarger);
    const float origin = running_max == -kInfinity ? 0.0F : running_max;
    Floats sums{};
    Floats rounded_sums{};
    for (int key = 0; key < end; key += kLanes) {
      const Floats probs = exp(load(scores + key) - origin);
      sums += probs;
      rounded_sums += Arithmetic::round(probs, &probs_[row][key]);
    }
    const float rescale =
        running_max == softmax.running_max ? 1.0F : exp(splat(softmax.running_max - origin))[0];
    softmax = {running_max, softmax.sum * rescale + fold(sums, kAdd),
               softmax.rounded_sum * rescale + fold(rounded_sums, kAdd)};
    rescales_[row] = rescale;
  }

  // To `dim` columns of the output, from `first` on.
  void add_values(const Tile& tile, int head, const TileRows<Arithmetic>& values, int first, int dim,
                  Prefetcher& next) {
    for (int column = 0; column < dim; column += 4 * kLanes) {
      for (int row = 0; row < block_rows_; row += kBlockRows) {
        float* out = out_ + index_of(head, row) * value_dim_ + first;
        if (column + 4 * kLanes <= dim) {
          value_block<Arithmetic, 4>(probs_[row], values.at, tile.count, column, rescales_ + row, out,
                                     value_dim_, next);
        } else {
          value_block<Arithmetic, 2>(probs_[row], values.at, tile.count, column, rescales_ + row, out,
                                     value_dim_, next);
        }
      }
    }
  }

  void finish_pass() {
    const int dim = cache_.value_dim();
    for (int head = 0; head < heads_; ++head) {
      for (int row = 0; row < rows_; ++row) {
        Softmax& softmax = softmax_[index_of(head, row)];
        const float rescale = softmax.add_sink(problem_.sink(item_, first_head_ + head, first_row_ + row));
        const bool empty = softmax.sum == 0.0F;
        const float factor = cache_.value_scale().of(first_head_ + head) * rescale / softmax.rounded_sum;
        const float* out = out_ + index_of(head, row) * value_dim_;
        const Destination to = problem_.destination(work_, item_, first_head_ + head, first_row_ + row);
        for (int first = 0; first < dim; first += kRun) {
          Run values;
          for (int i = 0; i < kRun; ++i)
            values.at[i] = out[Arithmetic::position(first) + Arithmetic::position(i)];
          store_run(empty ? Run{} : values * factor, to.out, to.dtype, first, dim);
        }
        to.write_lse(empty ? -kInfinity : softmax.running_max + logf(softmax.sum));
      }
    }
  }

  const Problem& problem_;
  const CacheView& cache_;
  const WorkList& work_;
  Item item_;
  const int rope_start_;  // these three are padded
  const int key_dim_;
  const int value_dim_;
  const int fitting_rows_;

  // The present pass.
  int first_row_ = 0;
  int rows_ = 0;
  int block_rows_ = 0;  // `rows_`, in whole blocks
  bool woven_ = false;  // never where Arithmetic widens, as that has few rows
  int first_head_ = 0;
  int heads_ = 0;
  Softmax softmax_[kMaxRows];
  alignas(64) Element queries_[kRoom];
  alignas(64) float out_[kRoom];
  Softmax flushed_softmax_[kMaxRows];  // these two are of its earlier stretches of keys
  alignas(64) float flushed_out_[kRoom];

  // The present tile and head.
  alignas(64) typename Arithmetic::Stored staging_[kRoom * Arithmetic::kDepth + 2 * kTileKeys * kRowPadding];
  alignas(64) float scores_[kTileRows][kTileKeys];
  alignas(64) Element probs_[kTileRows][kTileKeys];
  float rescales_[kTileRows];
};

// Not inlined, so that only one Attention is on the stack at a time.
template <class Arithmetic>
[[gnu::noinline]] bool attend_with(const Problem& problem, const WorkList& work, const Item& item) {
  return Attention<Arithmetic>(problem, work, item).run();
}

inline void attend(const Problem& problem, const WorkList& work, const Item& item) {
#ifdef __AVX512BF16__
  const bool in_pairs = problem.q.dtype == DType::kBFloat16 && Bf16Formats::has(problem.cache.format());
  if (in_pairs && attend_with<PairArithmetic>(problem, work, item)) return;
#endif
  using InPlace = TileRows<WideningArithmetic>;
  if (problem.row_end(item) - item.row_begin <= kFewRows && InPlace::can_point(problem.cache.a) &&
      InPlace::can_point(problem.cache.b)) {
    attend_with<WideningArithmetic>(problem, work, item);
    return;
  }
  attend_with<FloatArithmetic>(problem, work, item);
}

}  // namespace latens::cpu::LATENS_ISA
