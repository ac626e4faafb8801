// The exact tokens of a layer with a key transform. layer.h says which they are, and what Threads are.
#pragma once

#include "problems/decoder/layer.h"

namespace latens::rowwise {

// Adds them to the result of attention on the quantized cache. A job is one query head of one token.
struct AttendExact {
  Rotate step;  // which has run
  Rows out;
  const float* lses;  // [tokens, query heads]
  float scale;
  int window;

  [[nodiscard]] int jobs() const { return step.tokens * step.query_heads; }
  [[nodiscard]] int width() const { return step.cache.a.dim / kRun; }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int job) const {
    const int token = job / step.query_heads;
    const int head = job % step.query_heads;
    const int kv_head = head / (step.query_heads / step.cache.heads);
    const int dim = step.cache.a.dim;
    const auto load = [&](const std::byte* row, int first) {
      return load_run(row, out.dtype, first, first + kRun);
    };
    threads.await();
    const int done = step.cursor->done;
    const int position = done + token;
    const int count = count_exact(position, window);
    // Key i is i tokens back, and key kRecent is the sequence's first.
    const auto row_of = [&](int key, int of_head) -> const std::byte* {
      const int own = key < kRecent ? position - key : 0;
      if (own >= done) return step.heads.at(own - done, step.query_heads + of_head);
      return step.exact_row(key < kRecent ? own % kRecent : kRecent, of_head);
    };

    float probs[kRecent + 1];
    float largest = lses[job];
    for (int key = 0; key < count; ++key) {
      float product = 0;
      for (int first = threads.rank() * kRun; first < dim; first += threads.size() * kRun)
        product += dot(load(step.heads.at(token, head), first), load(row_of(key, kv_head), first));
      probs[key] = scale * threads.reduce(product, [](float a, float b) { return a + b; });
      largest = at_least(probs[key], largest);
    }
    const float of_older = expf(lses[job] - largest);
    float total = of_older;
    for (int key = 0; key < count; ++key) total += probs[key] = expf(probs[key] - largest);
    for (int first = threads.rank() * kRun; first < dim; first += threads.size() * kRun) {
      Run sums = load(out.at(token, head), first) * of_older;
      for (int key = 0; key < count; ++key)
        sums = add_scaled(sums, load(row_of(key, step.cache.heads + kv_head), first), probs[key]);
      store_run(sums * (1 / total), out.at(token, head), out.dtype, first, first + kRun);
    }
  }
};

// Keeps them, after a step of several tokens. A job is one key or value head of one token.
struct KeepExact {
  Rotate step;

  [[nodiscard]] int jobs() const { return step.tokens * 2 * step.cache.heads; }
  [[nodiscard]] int width() const { return step.cache.a.dim / 8; }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int job) const {
    const int token = job / (2 * step.cache.heads);
    const int head = job % (2 * step.cache.heads);
    threads.await();
    step.keep(threads, step.heads.at(token, step.query_heads + head), head, step.cursor->done + token,
              token >= step.tokens - kRecent);
  }
};

}  // namespace latens::rowwise
