// Attention's two matrix products, a register block at a time. Neither transposes the cache's rows.
#pragma once

#include "cpu/tile.h"

namespace latens::cpu::LATENS_ISA {

// Query rows in a block. With four columns of sums, they take half the registers.
inline constexpr int kBlockRows = kLanes == 16 ? 4 : 2;
inline constexpr int kBlockKeys = 4;
inline constexpr int kWovenRows = kLanes / 4;  // that share a vector, with sixteen bytes each
inline constexpr int kWovenBlockRows = kBlockRows * kWovenRows;
inline constexpr int kKeysPerPrefetch = 8;  // in value_block

// scores[row][key] = factor * queries[row] . keys[key], or += where `add`.
template <class Arithmetic, class Element, class Stored>
LATENS_HD void score_block(const Element* queries, int64_t query_stride, const Stored* const* keys, int dim,
                           float factor, bool add, float* scores) {
  Floats sums[kBlockRows][kBlockKeys]{};
  // NOLINTNEXTLINE(bugprone-sizeof-expression): the two types differ in other instantiations
  constexpr int kParts = sizeof(Element) / sizeof(Stored);  // vectors of a query that meet one of a key
  for (int64_t i = 0; i < dim; i += sizeof(Floats) / sizeof(Stored)) {
    Floats rows[kParts][kBlockRows];
    for (int part = 0; part < kParts; ++part) {
      for (int row = 0; row < kBlockRows; ++row)
        rows[part][row] = load(queries + row * query_stride + i + part * kLanes);
    }
    for (int key = 0; key < kBlockKeys; ++key) {
      const Floats stored = load_once(keys[key] + i);
      for (int part = 0; part < kParts; ++part) {
        const Floats column = kWidens<Arithmetic> ? WideningArithmetic::widen(stored, part) : stored;
        for (int row = 0; row < kBlockRows; ++row)
          sums[row][key] = Arithmetic::dot(rows[part][row], column, sums[row][key]);
      }
    }
  }
  for (int row = 0; row < kBlockRows; ++row, scores += kTileKeys) {
    store(scores, sum_each(sums[row]) * factor + (add ? load<Quad>(scores) : Quad{}));
  }
}

// The same for woven queries. A sum is then spread over four lanes, and not over a vector that must be
// folded.
template <class Arithmetic, class Element>
LATENS_HD void woven_score_block(const Element* queries, int64_t query_stride, const Element* const* keys,
                                 int dim, float factor, bool add, float* scores) {
  Floats sums[kBlockRows][kBlockKeys]{};
  for (int64_t i = 0; i < dim; i += sizeof(Quad) / sizeof(Element)) {
    Floats rows[kBlockRows];
    for (int row = 0; row < kBlockRows; ++row)
      rows[row] = load_once(queries + (row * query_stride + i) * kWovenRows);
    for (int key = 0; key < kBlockKeys; ++key) {
      const Floats column = load_repeated(keys[key] + i);
      for (int row = 0; row < kBlockRows; ++row)
        sums[row][key] = Arithmetic::dot(rows[row], column, sums[row][key]);
    }
  }
  for (const auto& row : sums) {
    Quad quads[kWovenRows];
    store(quads, sum_quads(row) * factor);
    for (int i = 0; i < kWovenRows; ++i, scores += kTileKeys)
      store(scores, add ? quads[i] + load<Quad>(scores) : quads[i]);
  }
}

// out[row] = rescales[row] * out[row] + probs[row] . values, for kVectors vectors from `column`.
template <class Arithmetic, int kVectors, class Element, class Stored>
LATENS_HD void value_block(const Element* probs, const Stored* const* values, int count, int column,
                           const float* rescales, float* out, int64_t out_stride, Prefetcher& next) {
  Floats sums[kBlockRows][kVectors]{};
  for (int key = 0; key < count; key += Arithmetic::kDepth) {
    if (key % kKeysPerPrefetch == 0) next.step();
    Floats columns[kVectors];
    for (int i = 0; i < kVectors; i += 2)
      Arithmetic::load_columns(values + key, column + i * kLanes, columns + i);
    for (int row = 0; row < kBlockRows; ++row) {
      const Floats prob = as_floats(Words{} + load<uint32_t>(probs + row * kTileKeys + key));
      for (int i = 0; i < kVectors; ++i) sums[row][i] = Arithmetic::dot(prob, columns[i], sums[row][i]);
    }
  }
  for (int row = 0; row < kBlockRows; ++row) {
    for (int i = 0; i < kVectors; ++i) {
      float* to = out + row * out_stride + column + i * kLanes;
      store(to, multiply_add(load(to), splat(rescales[row]), sums[row][i]));
    }
  }
}

}  // namespace latens::cpu::LATENS_ISA
