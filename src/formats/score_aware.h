// Rounds an NVFP4 block of a key so that its scores err least, and not its values. The queries that attend to
// a key lean towards their mean and towards the key itself, so an error along that direction costs more. The
// idea of such a loss is ScaNN's. Readers need not know of it.
#pragma once

#include "formats/nvfp4.h"

namespace latens::nvfp4 {

// The threads that share a block's search: here, one. Each of a team's searchers holds the whole block among
// its lanes, and tries some of the scales.
struct OneThread {
  static constexpr int kValues = kBlock;
  int searcher = 0;
  int searchers = 1;

  LATENS_HD static float sum(const Run& values) { return tree_sum(values); }
  LATENS_HD static float inverse(float value) { return 1.0F / value; }
  LATENS_HD static float decode_scale(int scale) { return E4M3::decode(static_cast<uint8_t>(scale)); }
  LATENS_HD static uint64_t least(uint64_t key) { return key; }
};

// Every team gives the same bits.
template <class Team>
class ScoreAwareSearch {
  static constexpr int kValues = Team::kValues;
  using Values = Pack<float, kValues>;

 public:
  // `values` are in units of the global scale. The loss is |error|^2 + (error . direction)^2.
  LATENS_HD ScoreAwareSearch(Team team, const Values& values, const Values& direction)
      : team_(team),
        values_(bounded(values, E2M1::kMax * E4M3::kMax)),
        direction_(bounded(direction, 1024)) {}

  // Returns the scale, and moves `unscaled`, which are the values times `global`, to where they round best.
  LATENS_HD int run(int nearest, Values& unscaled, float global) const {
    const Choice choice = best_scale(nearest);
    const float shift = rounded_product(best_shift(choice), global);
    LATENS_LANES
    for (int i = 0; i < kValues; ++i) unscaled.at[i] -= rounded_product(shift, direction_.at[i]);
    return choice.scale;
  }

 private:
  struct Choice {
    int scale;
    float loss;
    float along;  // error . direction
  };

  // So that no loss overflows, or is NaN.
  LATENS_HD static Values bounded(Values values, float bound) {
    LATENS_LANES
    for (float& value : values.at) value = at_most(at_least(value, -bound), bound);
    return values;
  }

  // FP8 products round code * scale again, to four bits, and other kernels do not. Halfway serves both.
  LATENS_HD static float as_read(float exact) {
    const uint32_t bits = bits_of(exact);
    return rounded_product(exact + float_of((bits + 0x7FFFFU + (bits >> 20 & 1U)) & 0xFFF00000U), 0.5F);
  }

  // Rounds the values, after moving them back along the direction by `shift`.
  [[nodiscard]] LATENS_HD Choice attempt(int scale, float shift) const {
    const float step = Team::decode_scale(scale);
    const float inverse = Team::inverse(step);
    Values squares;
    Values products;
    LATENS_LANES
    for (int i = 0; i < kValues; ++i) {
      const float target = values_.at[i] - rounded_product(shift, direction_.at[i]);
      const float code = E2M1::round(at_most(rounded_product(magnitude_of(target), inverse), E2M1::kMax));
      const uint32_t read = bits_of(as_read(rounded_product(code, step))) | (bits_of(target) & 0x80000000U);
      const float error = float_of(read) - values_.at[i];
      squares.at[i] = rounded_product(error, error);
      products.at[i] = rounded_product(error, direction_.at[i]);
    }
    const float along = Team::sum(products);
    return {scale, Team::sum(squares) + rounded_product(along, along), along};
  }

  // Searchers compare one key: the loss, the scale or 0 for the nearest, and the top of `along`.
  [[nodiscard]] LATENS_HD Choice best_scale(int nearest) const {
    uint64_t least = ~uint64_t{0};
    LATENS_ROLLED
    for (int first = -kSearchBelow; first <= kSearchAbove; first += team_.searchers) {
      const int offset = first + team_.searcher;
      const int scale = larger(1, smaller(nearest + smaller(offset, kSearchAbove), int{E4M3::kMaxCode}));
      const Choice tried = attempt(scale, 0);
      const auto rank = static_cast<uint32_t>(scale == nearest ? 0 : scale);
      const uint64_t key = uint64_t{bits_of(tried.loss)} << 32 | rank << 24 | bits_of(tried.along) >> 8;
      least = key < least ? key : least;
    }
    least = team_.least(least);
    const auto low = static_cast<uint32_t>(least);
    const auto rank = static_cast<int>(low >> 24);
    return {rank == 0 ? nearest : rank, float_of(static_cast<uint32_t>(least >> 32)), float_of(low << 8)};
  }

  // A shift flips the codes that were nearest to a tie. Were there many, one unit would be best.
  [[nodiscard]] LATENS_HD float best_shift(const Choice& choice) const {
    constexpr int kMostUnits = 2;
    Values squares;
    LATENS_LANES
    for (int i = 0; i < kValues; ++i) squares.at[i] = rounded_product(direction_.at[i], direction_.at[i]);
    const float unit = choice.along / (1 + Team::sum(squares));
    float least = choice.loss;
    float best = 0;
    LATENS_ROLLED
    for (int units = 1; units <= kMostUnits; ++units) {
      const float shift = rounded_product(unit, static_cast<float>(units));
      const float loss = attempt(choice.scale, shift).loss;
      best = loss < least ? shift : best;
      least = at_most(loss, least);
    }
    return best;
  }

  Team team_;
  Values values_;
  Values direction_;
};

}  // namespace latens::nvfp4
