// The decoder's small kernels for a batch of requests: those of include/latens/serving.h.
#pragma once

#include "formats/transfer.h"
#include "problems/decoder/sample.h"

namespace latens::rowwise {

// A job is a token.
struct AddAndNormalize {
  Rows addend;
  Normalize normalize;  // of the residual stream

  [[nodiscard]] int jobs() const { return normalize.jobs(); }
  [[nodiscard]] int width() const { return normalize.width(); }

  // A thread normalizes the runs that it has added to.
  template <class Threads>
  LATENS_HD void operator()(Threads threads, int token) const {
    const Rows& sums = normalize.in;
    const int dim = normalize.dim;
    threads.await();
    for (int first = threads.rank() * kRun; first < dim; first += threads.size() * kRun) {
      const Run sum = add_scaled(load_run(sums.at(token, 0), sums.dtype, first, dim),
                                 load_run(addend.at(token, 0), addend.dtype, first, dim), 1);
      store_run(sum, sums.at(token, 0), sums.dtype, first, dim);
    }
    normalize(threads, token);
  }
};

// A job is one head of one token: a query's, or one of either plane of the cache.
struct RopeAppend {
  Transfer transfer;
  Method method;
  bool appends;  // or else a cache's own transform does, afterwards
  Rows q;
  int query_heads;
  Slots positions;
  const float* frequencies;
  int pairs;
  float amplitude;
  bool interleaved;
  const float* query_gain;
  const float* key_gain;
  float epsilon;

  [[nodiscard]] LATENS_HD int all_heads() const { return query_heads + 2 * transfer.cache.heads; }
  [[nodiscard]] int jobs() const { return static_cast<int>(transfer.tokens) * all_heads(); }
  [[nodiscard]] int width() const { return larger(transfer.cache.a.dim / kRun, pairs); }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int job) const {
    const CacheView& cache = transfer.cache;
    const int token = job / all_heads();
    const int head = job % all_heads() - query_heads;  // negative for a query
    const bool second = head >= cache.heads;
    const Rows& rows = head < 0 ? q : (second ? transfer.b : transfer.a);
    std::byte* row = rows.at(token, head < 0 ? job % all_heads() : head % cache.heads);
    threads.await();
    if (head < 0 || second == cache.is_latent()) {
      const auto position = static_cast<float>(positions.at(token));
      const int dim = cache.is_latent() ? cache.b.dim : cache.a.dim;
      turn_head(threads, {row, rows.dtype, dim, head < 0 ? query_gain : key_gain, epsilon}, pairs,
                interleaved, [&](int pair) {
                  const float angle = position * frequencies[pair];
                  return Turn{amplitude * cosf(angle), amplitude * sinf(angle)};
                });
    }
    Place place{0, 0, head % cache.heads};
    if (head < 0 || !appends || !transfer.locate(token, place)) return;
    threads.sync();
    const Plane& plane = second ? cache.b : cache.a;
    for (int first = threads.rank() * kRun; first < plane.dim; first += threads.size() * kRun)
      append_run(plane, place, first, {row, rows.dtype, method, cache.is_latent()});
  }
};

// A job is a request.
struct SampleRows {
  Rows logits;
  int requests;
  int vocabulary;
  Slots seeds;
  Slots positions;
  const float* temperature;
  const int* top_k;
  const float* top_p;
  int* out;

  [[nodiscard]] int jobs() const { return requests; }
  [[nodiscard]] int width() const { return ceil_div(vocabulary, kRun); }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int request) const {
    threads.await();
    const auto seed = static_cast<uint64_t>(seeds.at(request));
    const Sampling how{temperature[request],
                       top_k[request],
                       top_p[request],
                       {static_cast<uint32_t>(seed), static_cast<uint32_t>(seed >> 32)}};
    const int token =
        Sampler<Threads>(threads, reinterpret_cast<const float*>(logits.at(request, 0)), vocabulary)
            .choose(how, static_cast<int>(positions.at(request)));
    if (threads.rank() == 0) out[request] = token;
  }
};

// A job is one slot of one page.
struct CopyPages {
  // One of a cache's tensors.
  struct Array {
    Paged rows;
    int slots = 0;
    int heads = 0;
    int bytes = 0;  // of a row
  };

  static constexpr int kArrays = 5;

  Array arrays[kArrays];
  Slots sources;
  Slots targets;
  int count;
  int num_pages;

  [[nodiscard]] int jobs() const { return count * arrays[0].slots; }
  [[nodiscard]] int width() const { return arrays[0].heads * ceil_div(arrays[0].bytes, kRun); }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int job) const {
    const int slot = job % arrays[0].slots;
    threads.await();
    const int64_t from = sources.at(job / arrays[0].slots);
    const int64_t to = targets.at(job / arrays[0].slots);
    if (from < 0 || from >= num_pages || to < 0 || to >= num_pages) return;
    for (const Array& array : arrays) {
      const int runs = ceil_div(array.bytes, +kRun);
      for (int i = threads.rank(); slot < array.slots && i < array.heads * runs; i += threads.size()) {
        const int first = i % runs * kRun;
        const int length = run_length(first, array.bytes);
        Pack<uint8_t>::load(array.rows.at(static_cast<int>(from), slot, i / runs) + first, length)
            .store(array.rows.at(static_cast<int>(to), slot, i / runs) + first, length);
      }
    }
  }
};

}  // namespace latens::rowwise
