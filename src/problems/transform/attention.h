// Attention on a cache with a transform. PrepareQueries goes before an ordinary attention kernel, which sees
// a plain cache and leaves a partial result, and Finish goes after it.
#pragma once

#include <cmath>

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
  Rows out;  // float32, for latents. Other values need no rotation, and go straight to the caller's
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

  struct Column {
    int first_page;  // the token's entry of Scratch::first_pages
    Run first_key;
    Run mean;
    Run scales;
  };

  [[nodiscard]] Grid grid() const {
    const CacheView& view = cache.view;
    return {problem.tokens,
            problem.group * view.heads,
            {view.a.dim, view.key_dim() - view.a.dim},
            {true, true},
            problem.group};
  }

  [[nodiscard]] LATENS_HD Column column(RunAt at) const {
    const int channel = cache.channel(at.second, at.first);
    Column column{0,
                  {},
                  cache.transform.mean_at(kv_head(at), channel),
                  cache.transform.scales_at(kv_head(at), channel)};
    column.first_page = first_page(static_cast<int>(at.token));
    if (column.first_page >= 0)
      column.first_key = cache.decode(at.second, {column.first_page, 0, kv_head(at)}, at.first, true);
    return column;
  }

  [[nodiscard]] LATENS_HD Run load(RunAt at, const Column& column) const {
    const Rows& rows = at.second ? problem.q_rope : problem.q;
    const std::byte* row = rows.at(at.token, at.head);
    const Run query = rows.dtype == DType::kE4M3
                          ? load_run<E4M3>(row, at.first, kRun) * problem.q_scale.of(kv_head(at))
                          : load_run(row, rows.dtype, at.first, at.first + kRun);
    term_of(scratch.offsets, at, cache.channel(at.second, at.first)) = dot(query, column.mean);
    return Transform::scaled(query, column.scales);
  }

  LATENS_HD void store(RunAt at, const Column& column, const Run& query) const {
    const int channel = cache.channel(at.second, at.first);
    store_saturated(query, scratch.queries.at(at.token, at.head), scratch.queries.dtype, channel);
    if (at.head == 0 && channel == 0) scratch.first_pages[at.token] = column.first_page;
    term_of(scratch.first_terms, at, channel) = dot(query, column.first_key);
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
  struct Column {
    int first_page;
    Run first_value;
    float weight;  // of the keys, in the row that was loaded last
  };

  [[nodiscard]] Grid grid() const {
    const CacheView& view = cache.view;
    return {problem.tokens,
            problem.group * view.heads,
            {view.value_dim(), 0},
            {view.is_latent(), false},
            problem.group};
  }

  [[nodiscard]] LATENS_HD Column column(RunAt at) const {
    const int page = scratch.first_pages[at.token];
    if (page < 0) return {page, {}, 0};
    return {page, cache.decode(!cache.view.is_latent(), {page, 0, kv_head(at)}, at.first, true), 0};
  }

  [[nodiscard]] LATENS_HD Run load(RunAt at, Column& column) const {
    const Rows& rows = cache.view.is_latent() ? scratch.out : problem.out;
    const Run sums = load_run(rows.at(at.token, at.head), rows.dtype, at.first, at.first + kRun);
    const Shares shares = shares_of(at, column.first_page);
    if (at.first == 0) problem.result({static_cast<int>(at.token), at.head}).write_lse(shares.lse);
    column.weight = shares.first + shares.others;
    return add_scaled(sums * shares.others, column.first_value, shares.first);
  }

  LATENS_HD void store(RunAt at, const Column& column, Run values) const {
    if (cache.view.is_latent()) values = cache.transform.restored(values, 0, at.first, column.weight);
    store_run(values, problem.out.at(at.token, at.head), problem.out.dtype, at.first, at.first + kRun);
  }

 private:
  // Of a row's probability. The rest is the sink's.
  struct Shares {
    float first;
    float others;
    float lse;
  };

  [[nodiscard]] LATENS_HD Shares shares_of(RunAt at, int page) const {
    const int terms = cache.transform.key_dim / kRun;
    // Logits lack `offset` until the end, as it may be far larger than their differences.
    float offset = problem.scale * sum_of(scratch.offsets.at(at.token, at.head), terms);
    float first = problem.scale * sum_of(scratch.first_terms.at(at.token, at.head), terms);
    const float others = *reinterpret_cast<const float*>(scratch.lse.at(at.token, at.head));
    const float sink = problem.sinks != nullptr ? problem.sinks[at.head] : -kInfinity;
    if (page == Scratch::kPadding) return {0, 0, -kInfinity};
    if (page < 0 && others == -kInfinity) return {0, 0, sink};
    if (problem.softcap > 0) {  // the attention kernel has then added it too
      first = problem.softcap * tanhf((first + offset) * problem.inverse_softcap);
      offset = 0;
    }
    if (page < 0) first = -kInfinity;
    const float largest = at_least(first, at_least(others, sink - offset));
    const float of_first = expf(first - largest);
    const float of_others = expf(others - largest);
    const float total = of_first + of_others + expf(sink - offset - largest);
    return {of_first / total, of_others / total, largest + logf(total) + offset};
  }
};

}  // namespace latens::transform
