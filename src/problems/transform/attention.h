// Attention on a cache with a transform. PrepareQueries goes before an ordinary attention kernel, which sees
// a plain cache and leaves a partial result, and Finish goes after it.
#pragma once

#include "problems/attention/problem.h"
#include "problems/attention/step.h"
#include "problems/transform/rotating.h"

namespace latens::transform {

// What passes between the three kernels. A dot product is left as one term for each run of the key, so that
// no thread waits for another.
struct Scratch {
  static constexpr int kUnseen = -1;
  static constexpr int kPadding = -2;

  Rows queries;                // [tokens, heads, key dim]
  Rows offsets;                // float32 [tokens, heads, runs]: of query . mean
  Rows first_terms;            // the same, of the product with the request's first key
  int* first_pages = nullptr;  // [tokens]: where that key lies, if it is Finish's to add
  Rows out;                    // float32
  Rows lse;
};

LATENS_HD float& term_of(const Rows& terms, RunAt at, int channel) {
  return reinterpret_cast<float*>(terms.at(at.token, at.head))[channel / kRun];
}

struct Attending {
  Problem problem;  // as the caller posed it
  TransformedCache cache;
  Scratch scratch;

  [[nodiscard]] LATENS_HD int kv_head(RunAt at) const { return problem.by_group.divide(at.head).quotient; }
};

struct PrepareQueries : Attending {
  Step step;

  [[nodiscard]] Grid grid() const {
    const CacheView& view = cache.view;
    return {
        problem.tokens, problem.group * view.heads, {view.a.dim, view.key_dim() - view.a.dim}, {true, true}};
  }

  [[nodiscard]] LATENS_HD Run load(RunAt at) const {
    const Rows& rows = at.second ? problem.q_rope : problem.q;
    const std::byte* row = rows.at(at.token, at.head);
    const Run query = rows.dtype == DType::kE4M3
                          ? load_run<E4M3>(row, at.first, kRun) * problem.q_scale.of(kv_head(at))
                          : load_run(row, rows.dtype, at.first, at.first + kRun);
    const int channel = cache.channel(at.second, at.first);
    term_of(scratch.offsets, at, channel) = dot(query, cache.transform.mean_at(kv_head(at), channel));
    return cache.transform.scaled(query, kv_head(at), channel);
  }

  LATENS_HD void store(RunAt at, const Run& query) const {
    const int channel = cache.channel(at.second, at.first);
    store_saturated(query, scratch.queries.at(at.token, at.head), scratch.queries.dtype, channel);
    const int page = first_page(static_cast<int>(at.token));
    if (at.head == 0 && channel == 0) scratch.first_pages[at.token] = page;
    if (page < 0) return;
    term_of(scratch.first_terms, at, channel) =
        dot(query, cache.decode(at.second, {page, 0, kv_head(at)}, at.first, true));
  }

 private:
  [[nodiscard]] LATENS_HD int first_page(int token) const {
    const Item item = step.item_of(token);
    if (item.row_end == 0) return Scratch::kPadding;
    if (!cache.residuals || !problem.sees(item, item.row_begin, 0)) return Scratch::kUnseen;
    return problem.place_of(item.request, 0).page;
  }
};

// Merges the partial result with the request's first token and the sink, and puts it in the caller's basis.
struct Finish : Attending {
  [[nodiscard]] Grid grid() const {
    const CacheView& view = cache.view;
    return {problem.tokens, problem.group * view.heads, {view.value_dim(), 0}, {view.is_latent(), false}};
  }

  [[nodiscard]] LATENS_HD Run load(RunAt at) const {
    const Shares shares = shares_of(at);
    if (at.first == 0) problem.result({static_cast<int>(at.token), at.head}).write_lse(shares.lse);
    const Run sums = load_run<FP32>(scratch.out.at(at.token, at.head), at.first, kRun) * shares.others;
    const int page = scratch.first_pages[at.token];
    if (page < 0) return sums;
    return add_scaled(sums, cache.decode(!cache.view.is_latent(), {page, 0, kv_head(at)}, at.first, true),
                      shares.first);
  }

  LATENS_HD void store(RunAt at, Run values) const {
    if (cache.view.is_latent()) {
      const Shares shares = shares_of(at);
      values = cache.transform.restored(values, 0, at.first, shares.first + shares.others);
    }
    store_run(values, problem.out.at(at.token, at.head), problem.out.dtype, at.first, at.first + kRun);
  }

 private:
  // Of a row's probability. The rest is the sink's.
  struct Shares {
    float first;
    float others;
    float lse;
  };

  [[nodiscard]] LATENS_HD Shares shares_of(RunAt at) const {
    const int page = scratch.first_pages[at.token];
    if (page == Scratch::kPadding) return {0, 0, -kInfinity};
    const int terms = cache.transform.key_dim / kRun;
    const auto score_of = [&](const Rows& rows) {
      return problem.scale * sum_of(rows.at(at.token, at.head), terms);
    };
    // Logits lack `offset` until the end, as it may be far larger than their differences.
    float offset = score_of(scratch.offsets);
    float first = page >= 0 ? score_of(scratch.first_terms) : -kInfinity;
    if (problem.softcap > 0) {  // the attention kernel has then added it too
      if (page >= 0) first = problem.softcap * tanhf((first + offset) * problem.inverse_softcap);
      offset = 0;
    }
    const float others = *reinterpret_cast<const float*>(scratch.lse.at(at.token, at.head));
    const float sink = problem.sinks != nullptr ? problem.sinks[at.head] : -kInfinity;
    if (page < 0 && others == -kInfinity) return {0, 0, sink};
    const float largest = at_least(first, at_least(others, sink - offset));
    const float of_first = expf(first - largest);
    const float of_others = expf(others - largest);
    const float total = of_first + of_others + expf(sink - offset - largest);
    return {of_first / total, of_others / total, largest + logf(total) + offset};
  }
};

}  // namespace latens::transform
