// The decoder's small kernels, written once for host and device. Each runs a job on some Threads: a CUDA
// block, a warp or one CPU thread. They have rank(), size() and sync(), and:
//   await()                  waits for the kernel before, and must precede any access to what kernels write
//   reduce(value, combine)   gives every thread the same combination of all values; T{} must be neutral
//   rotate(dim, load, store) as hadamard::rotate
#pragma once

#include <cmath>

#include "formats/transform.h"

namespace latens::rowwise {

// A layer with a key transform keeps the sequence's first token and its last kRecent in the activations'
// type. Its quantized cache then holds position p at slot p - 1, and attention there lags by kLag tokens. All
// keys and queries are in the transformed basis, as a softmax ignores what centring takes from every score.
inline constexpr int kRecent = 16;
inline constexpr int kLag = kRecent + 1;

// How many of those a query sees. The window is above kRecent.
LATENS_HD int count_exact(int position, int window) {
  return position < kRecent ? position + 1 : kRecent + (position < window ? 1 : 0);
}

// Where the sequence stands. It lives on the device, so that one graph serves every token.
struct Cursor {
  int done = 0;    // the tokens that the cache held before this step
  int length = 0;  // and after it
  int lagged_length = 0;
  int query_starts[2] = {};
};

// The cosine and sine of one RoPE angle.
struct alignas(8) Turn {
  float cos;
  float sin;
};

LATENS_HD float value_at(const std::byte* row, DType dtype, int index) {
  if (dtype == DType::kFloat32) return reinterpret_cast<const float*>(row)[index];
  const uint16_t bits = reinterpret_cast<const uint16_t*>(row)[index];
  return dtype == DType::kBFloat16 ? BF16::decode(bits) : FP16::decode(bits);
}

LATENS_HD void set_value(std::byte* row, DType dtype, int index, float value) {
  if (dtype == DType::kFloat32) {
    reinterpret_cast<float*>(row)[index] = value;
  } else {
    reinterpret_cast<uint16_t*>(row)[index] =
        dtype == DType::kBFloat16 ? BF16::encode(value) : FP16::encode(value);
  }
}

template <class Threads>
LATENS_HD float inverse_rms(Threads threads, float squares, int dim, float epsilon) {
  const float total = threads.reduce(squares, [](float a, float b) { return a + b; });
  return 1.0F / sqrtf(total / static_cast<float>(dim) + epsilon);
}

// Begins a step. A job is a token: it looks up its embedding, and works out the angles that all layers share.
struct Embed {
  Cursor* cursor;
  const int* ids;  // of the whole sequence
  int tokens;
  Rows table;
  int vocabulary;
  Rows residual;
  int dim;
  const float* frequencies;  // [pairs]
  int pairs;
  float amplitude;
  Turn* turns;  // [tokens, pairs]

  [[nodiscard]] int jobs() const { return tokens; }
  [[nodiscard]] int width() const { return ceil_div(dim, kRun); }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int token) const {
    threads.await();
    const int position = cursor->done + token;
    // A step may be queued behind a sample that failed.
    const std::byte* row = table.at(smaller(larger(ids[position], 0), vocabulary - 1), 0);
    for (int first = threads.rank() * kRun; first < dim; first += threads.size() * kRun) {
      store_run(load_run(row, table.dtype, first, dim), residual.at(token, 0), DType::kFloat32, first, dim);
    }
    for (int pair = threads.rank(); pair < pairs; pair += threads.size()) {
      const float angle = static_cast<float>(position) * frequencies[pair];
      turns[token * pairs + pair] = {amplitude * cosf(angle), amplitude * sinf(angle)};
    }
    if (token == 0 && threads.rank() == 0) {
      cursor->length = position + tokens;
      cursor->lagged_length = larger(position + tokens - kLag, 0);
      cursor->query_starts[0] = 0;
      cursor->query_starts[1] = tokens;
    }
  }
};

// RMSNorm. A job is a token.
struct Normalize {
  Rows in;
  Rows gain;
  Rows out;
  int tokens;
  int dim;
  float epsilon;
  bool gain_is_constant = false;  // then it comes from DRAM before the prior kernel ends

  [[nodiscard]] int jobs() const { return tokens; }
  [[nodiscard]] int width() const { return ceil_div(dim, kRun); }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int token) const {
    const int mine = threads.rank() * kRun;
    const int step = threads.size() * kRun;
    const auto load = [&](const Rows& rows, int row, int first) {
      return first < dim ? load_run(rows.at(row, 0), rows.dtype, first, dim) : Run{};
    };
    if (!gain_is_constant) threads.await();
    Run gains = load(gain, 0, mine);
    threads.await();
    Run squares{};
    for (int first = mine; first < dim; first += step) {
      const Run values = load(in, token, first);
      LATENS_LANES
      for (int i = 0; i < kRun; ++i) squares.at[i] += values.at[i] * values.at[i];
    }
    float sum = 0;
    for (const float square : squares.at) sum += square;
    const float factor = inverse_rms(threads, sum, dim, epsilon);
    for (int first = mine; first < dim; first += step) {
      Run values = load(in, token, first);
      LATENS_LANES
      for (int i = 0; i < kRun; ++i) values.at[i] *= factor * gains.at[i];
      store_run(values, out.at(token, 0), out.dtype, first, dim);
      gains = load(gain, 0, first + step);
    }
  }
};

struct Head {
  std::byte* row;
  DType dtype;
  int dim;
  const float* gain;  // null where it has no norm of its own
  float epsilon;
};

// The head's norm, and RoPE on its first `pairs`. Channel i pairs with i + pairs, as in Hugging Face's
// checkpoints, unless they are `interleaved`.
template <class Threads, class Angle>
LATENS_HD void turn_head(Threads threads, const Head& head, int pairs, bool interleaved, Angle angle_of) {
  float factor = 1;
  if (head.gain != nullptr) {
    float squares = 0;
    for (int i = threads.rank(); i < head.dim; i += threads.size()) {
      squares += value_at(head.row, head.dtype, i) * value_at(head.row, head.dtype, i);
    }
    factor = inverse_rms(threads, squares, head.dim, head.epsilon);
  }
  const auto normalized = [&](int i) {
    return value_at(head.row, head.dtype, i) * (head.gain != nullptr ? factor * head.gain[i] : 1);
  };
  for (int i = threads.rank(); i < head.dim / 2; i += threads.size()) {
    const bool neighbours = interleaved || i >= pairs;
    const int first = neighbours ? 2 * i : i;
    const int second = neighbours ? 2 * i + 1 : i + pairs;
    const float x = normalized(first);
    const float y = normalized(second);
    const Turn angle = i < pairs ? angle_of(i) : Turn{1, 0};
    set_value(head.row, head.dtype, first, x * angle.cos - y * angle.sin);
    set_value(head.row, head.dtype, second, y * angle.cos + x * angle.sin);
  }
}

// All between the QKV GEMM and attention: the heads' own norm, RoPE, the key transform and the append. A job
// is one head of one token.
struct Rotate {
  const Cursor* cursor;
  Rows heads;  // [tokens, query heads + 2 * KV heads, dim], changed in place
  int tokens;
  int query_heads;
  const float* query_gain;  // [dim], or null where heads have no norm
  const float* key_gain;
  float epsilon;
  const Turn* turns;
  CacheView cache;
  Method method;
  Transform transform;
  CacheView
      exact;  // with a transform, one page: position p at slot p % kRecent, and the first at kRecent too

  [[nodiscard]] LATENS_HD int all_heads() const { return query_heads + 2 * cache.heads; }
  [[nodiscard]] int jobs() const { return tokens * all_heads(); }
  [[nodiscard]] int width() const { return cache.a.dim / 2; }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int job) const {
    const int token = job / all_heads();
    threads.await();
    apply(threads, heads.at(token, job % all_heads()), job % all_heads(), cursor->done + token,
          turns + token * (cache.a.dim / 2));
  }

  // To `row`, which holds head `index` of all.
  template <class Threads>
  LATENS_HD void apply(Threads threads, std::byte* row, int index, int position, const Turn* angles) const {
    const int head = index - query_heads;  // negative for a query
    const bool is_value = head >= cache.heads;
    if (!is_value) {
      turn_head(threads, {row, heads.dtype, cache.a.dim, head < 0 ? query_gain : key_gain, epsilon},
                cache.a.dim / 2, false, [&](int pair) { return angles[pair]; });
    }
    if (transform && !is_value) change_basis(threads, row, index);
    if (head < 0) return;
    threads.sync();
    // A longer step would overwrite exact tokens that its first queries still need.
    if (transform && tokens == 1) keep(threads, row, head, position, true);
    const int slot = transform ? position - 1 : position;
    if (slot < 0) return;
    const Place place{slot / cache.page_size, slot % cache.page_size, head % cache.heads};
    const float excess = transform && cache.format() == Format::kNVFP4 ? kNvfp4Excess : 0;
    for (int first = threads.rank() * kRun; first < cache.a.dim; first += threads.size() * kRun) {
      encode_run(is_value ? cache.b : cache.a, place, first, {row, heads.dtype, method, false, excess});
    }
  }

  // `head` counts the keys' heads and then the values'.
  [[nodiscard]] LATENS_HD std::byte* exact_row(int slot, int head) const {
    return exact.a.codes.at(0, slot, head);
  }

  template <class Threads>
  LATENS_HD void keep(Threads threads, const std::byte* row, int head, int position, bool is_recent) const {
    using Bytes = Pack<uint32_t, 4>;
    const int step = threads.size() * int{sizeof(Bytes)};
    for (int at = threads.rank() * int{sizeof(Bytes)}; at < cache.a.dim * size_of(heads.dtype); at += step) {
      const Bytes bytes = Bytes::load(row + at);
      if (is_recent) bytes.store(exact_row(position % kRecent, head) + at);
      if (position == 0) bytes.store(exact_row(kRecent, head) + at);
    }
  }

  template <class Threads>
  LATENS_HD void change_basis(Threads threads, std::byte* row, int index) const {
    const bool is_query = index < query_heads;
    const int kv_head = is_query ? index / (query_heads / cache.heads) : index - query_heads;
    threads.sync();
    threads.rotate(
        cache.a.dim,
        [&](int first) {
          const Run values = load_run(row, heads.dtype, first, first + kRun);
          return is_query ? transform.scaled(values, kv_head, first)
                          : transform.standardized(values, kv_head, first);
        },
        [&](int first, const Run& values) { store_saturated(values, row, heads.dtype, first); });
  }
};

}  // namespace latens::rowwise
