// Chooses the next token, without a sort. layer.h says what Threads are.
#pragma once

#include "problems/decoder/layer.h"

namespace latens::rowwise {

struct Sampling {
  float temperature = 0;  // 0 is greedy
  int top_k = 0;          // 0 is all
  float top_p = 1;        // of what top_k leaves
  uint32_t seed[2] = {};
};

// What is chosen from logits that hold NaN or +infinity, or nothing finite.
inline constexpr int kNoToken = -1;

// A token's cost is its distance below the largest logit, over the temperature, so its probability mass is
// e^-cost. Top-k and top-p each keep the tokens up to some cost, with all that tie there.
template <class Threads>
class Sampler {
 public:
  LATENS_HD Sampler(Threads threads, const float* logits, int count)
      : threads_(threads), logits_(logits), count_(count) {}

  LATENS_HD int choose(const Sampling& how, int position) {
    const Pick top = cheapest([](float logit, int) { return is_nan(logit) ? -kInfinity : -logit; });
    if (magnitude_of(top.cost) == kInfinity) return kNoToken;
    if (how.temperature == 0) return top.token;
    largest_ = -top.cost;
    coldness_ = at_most(1 / how.temperature, 0x1p100F);

    float bound = kNegligible;
    if (how.top_k > 0) bound = bound_for(how.top_k, bound, [](float) { return 1.0F; });
    if (how.top_p < 1) {
      const auto mass = [](float cost) { return expf(-cost); };
      bound = bound_for(how.top_p * split_at(bound, mass).mass, bound, mass);
    }
    // Gumbel-max: the least of cost minus Gumbel noise is a draw from the softmax.
    const uint64_t key = mix(mix(uint64_t{how.seed[1]} << 32 | how.seed[0]) + position);
    const auto noisy_cost = [&](float logit, int token) {
      if (cost_of(logit) > bound) return kInfinity;
      const float uniform = (static_cast<float>(static_cast<uint32_t>(mix(key + token))) + 0.5F) * 0x1p-32F;
      return cost_of(logit) + logf(-log1pf(-at_most(uniform, 1 - 0x1p-24F)));
    };
    return cheapest(noisy_cost).token;
  }

 private:
  // Noise from 32 random bits cannot make up a larger cost.
  static constexpr float kNegligible = 26;

  struct Pick {
    float cost = kInfinity;
    int token = 0;
  };

  // The tokens up to a pivot: their mass, their largest cost, and the least cost of the others.
  struct Split {
    float mass = 0;
    float below = 0;
    float above = kInfinity;
  };

  // SplitMix64's output function, by Steele, Lea and Flood.
  LATENS_HD static uint64_t mix(uint64_t x) {
    x *= 0x9E3779B97F4A7C15U;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9U;
    x = (x ^ x >> 27) * 0x94D049BB133111EBU;
    return x ^ x >> 31;
  }

  [[nodiscard]] LATENS_HD float cost_of(float logit) const {
    return rounded_product(largest_ - logit, coldness_);
  }

  // In runs, so that a GPU thread has several loads under way.
  template <class Visit>
  LATENS_HD void for_each(Visit visit) const {
    for (int first = threads_.rank() * kRun; first < count_; first += threads_.size() * kRun) {
      const Run run = load_run(reinterpret_cast<const std::byte*>(logits_), DType::kFloat32, first, count_);
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
      for (int i = 0; i < kRun; ++i) {
        if (first + i < count_) visit(run.at[i], first + i);
      }
    }
  }

  // A tie goes to the lower token.
  template <class Cost>
  [[nodiscard]] LATENS_HD Pick cheapest(Cost cost) const {
    Pick best;
    for_each([&](float logit, int token) {
      const Pick pick{cost(logit, token), token};
      if (pick.cost < best.cost) best = pick;
    });
    return threads_.reduce(best, [](Pick a, Pick b) {
      return a.cost < b.cost || (a.cost == b.cost && a.token < b.token) ? a : b;
    });
  }

  template <class Mass>
  [[nodiscard]] LATENS_HD Split split_at(float pivot, Mass mass) const {
    Split split;
    for_each([&](float logit, int) {
      const float cost = cost_of(logit);
      if (cost <= pivot) {
        split.mass += mass(cost);
        split.below = at_least(cost, split.below);
      } else {
        split.above = at_most(cost, split.above);
      }
    });
    return threads_.reduce(split, [](Split a, Split b) {
      return Split{a.mass + b.mass, at_least(a.below, b.below), at_most(a.above, b.above)};
    });
  }

  // The least bound whose tokens have a mass of `target`, or else `high`. It bisects, and moves each end to a
  // cost that a token has, so it ends when one cost is left.
  template <class Mass>
  [[nodiscard]] LATENS_HD float bound_for(float target, float high, Mass mass) const {
    for (float low = 0; low < high;) {
      const float middle = (low + high) / 2;
      const Split split = split_at(middle < high ? middle : low, mass);
      if (split.mass >= target) {
        high = split.below;
      } else {
        low = split.above;
      }
    }
    return high;
  }

  Threads threads_;
  const float* logits_;
  int count_;
  float largest_ = 0;
  float coldness_ = 1;
};

// Ends a step: adds a token to the sequence, and tells the host. It is one job.
struct Sample {
  Cursor* cursor;
  int* ids;
  const float* logits;
  int vocabulary;
  const Sampling* sampling;
  int* replies;  // [2], in the host's memory, for even and odd positions

  [[nodiscard]] static int jobs() { return 1; }
  [[nodiscard]] int width() const { return ceil_div(vocabulary, kRun); }

  template <class Threads>
  LATENS_HD void operator()(Threads threads, int /*job*/) const {
    threads.await();
    const int position = cursor->length;
    const int token = Sampler<Threads>(threads, logits, vocabulary).choose(Sampling(*sampling), position);
    if (threads.rank() > 0) return;
    ids[position] = replies[position % 2] = token;
    cursor->done = position;
  }
};

}  // namespace latens::rowwise
