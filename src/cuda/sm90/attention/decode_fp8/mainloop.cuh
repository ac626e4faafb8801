// The FP8 decode kernel's mainloop: S^T = K Q^T and O^T += V^T P^T, both in E4M3. Each code is dequantized
// once. An 8-bit wgmma keeps 14 bits of a sum, so each round's product starts from zero and is added in
// float32. That also lets each round's probabilities have a scale of their own.
#pragma once

#include "cuda/sm90/attention/decode_fp8/queries.cuh"
#include "cuda/sm90/attention/decode_fp8/reader.cuh"
#include "cuda/sm90/attention/decode_fp8/results.cuh"

namespace latens::sm90 {

template <class Config>
class Fp8DecodeConsumer {
  using Thread = CrewThread<Config>;
  using Reader = RunReader<Config>;
  using Sums = Fp8Sums<Config>;
  static constexpr int kRows = Config::kRows;
  static constexpr int kTiles = Config::kTiles;
  // Whether there are registers to load and to multiply further ahead.
  static constexpr bool kHasRoom = kRows < 64 || Config::kMla;
  // With no room for a second stage, registers stand in for it, so that the next tile has a round to come.
  static constexpr bool kEmptiesAtOnce = Config::kMla && Config::kStages == 1;
  using Scores = float[kTiles][kRows / 2];
  using Totals = Pack<uint32_t, kRows / 8>;  // of a thread's probabilities in a round, as FP16 pairs

 public:
  __device__ Fp8DecodeConsumer(const Problem& problem, typename Config::Shared& shared, Thread thread)
      : problem_(problem),
        stages_(shared.stages[thread.crew][thread.squad()]),
        crew_(shared.crews[thread.crew]),
        squad_(crew_.squads[thread.squad()]),
        tables_(&shared.tables),
        thread_(thread) {
    ring_.advance(kTiles * thread.member(), Config::kStages);
  }

  __device__ void run(const WorkList& work, const common::Tasks& tasks, const common::Task& task) {
    QueryStager<Config>(problem_, task, crew_, thread_.fresh()).run();
    const KeyRange seen =
        problem_.seen_by_all(task.item, task.row_begin, std::min(task.row_begin + kRows, task.row_end));
    const KeyRange plain{ptx::uniform(larger(seen.begin, problem_.residuals ? 1 : 0)),
                         ptx::uniform(seen.end)};
    const int index = ptx::uniform(task.index);
    const int end = ptx::uniform(task.item.key_end);
    Sums sums;
    for (int key = ptx::uniform(task.item.key_begin) + thread_.squad() * Config::kRoundKeys; key < end;
         key += Config::kSquads * Config::kRoundKeys) {
      Scores scores;
      multiply_keys(scores);
      if (problem_.softcap > 0) {
#pragma unroll
        for (int i = 0; i < kTiles * kRows / 2; ++i) at(scores, i) = common::capped(problem_, at(scores, i));
      }
      if (!plain.holds(key, Config::kRoundKeys)) mask(scores, tasks.at(index), key);
      share_maxes(scores);
      thread_.sync_squad();
      if constexpr (Config::kMla && !kEmptiesAtOnce) free_stages();
      choose_references(sums);
      if constexpr (!Config::kMla) transpose_values();
      Totals totals = write_probs(scores);
      if (kRows == 64)
        totals.at[0] = thread_.reduce(totals, common::plus).at[0];  // or they delay the product
      ptx::fence_proxy_async();
      thread_.sync_squad();
      if constexpr (!Config::kMla) free_stages();
      multiply_values(sums, totals);
      ring_.advance(Config::kRoundTiles, Config::kStages);
    }
    const common::Task again = tasks.at(index);
    ResultWriter<Config>(problem_, work, again, crew_, thread_.fresh()).run(sums);
  }

 private:
  __device__ static float& at(Scores& scores, int i) { return scores[i / (kRows / 2)][i % (kRows / 2)]; }

  [[nodiscard]] __device__ common::RingCursor<> cursor(int tile) const {
    common::RingCursor<> moved = ring_;
    if (tile > 0) moved.advance(tile, Config::kStages);
    return moved;
  }

  // In order and by one thread, as each producer sees only some of a stage's phases.
  __device__ void free_stages() const {
    if (thread_.squad_warp() != 0 || !ptx::elect_one()) return;
#pragma unroll
    for (int tile = 0; tile < Config::kRoundTiles; ++tile) squad_.empty[cursor(tile).stage].arrive();
  }

  // Which 16 of the round's keys this warp has.
  [[nodiscard]] __device__ int sixteenth(int tile) const {
    return 4 * (kTiles * thread_.member() + tile) + thread_.warp % 4;
  }

  __device__ void store_values(int tile, int step, const uint32_t (&halves)[2][4]) const {
    store_transposed(
        ptx::shared_address(squad_.round.values.pairs[sixteenth(tile)][64 * step + thread_.lane]), halves);
  }

  // Calls use(tile, step, halves) on the warpgroup's keys or values, with their loads ahead.
  template <int kSteps, class Use>
  __device__ void for_each_step(bool of_values, Use use) const {
    Reader readers[kTiles];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      readers[tile] = Reader(stages_[cursor(tile).stage], of_values, tables_,
                             Reader::key_of(thread_.warp, thread_.lane), thread_.lane % 4);
    }
    constexpr int kAhead = kHasRoom ? 2 : 1;
    constexpr int kCount = kTiles * kSteps;
    typename Reader::Codes codes[kCount];
    typename Reader::Lookups lookups[kCount];
#pragma unroll
    for (int i = -kAhead; i < kCount; ++i) {
      if (const int next = i + kAhead; next < kCount) {
        if (!kEmptiesAtOnce || next < kAhead) codes[next] = readers[next / kSteps].codes(next % kSteps);
        lookups[next] = readers[next / kSteps].lookups(next % kSteps);
      }
      if (i < 0) continue;
#pragma unroll
      for (int later = kAhead; kEmptiesAtOnce && i == 0 && later < kCount; ++later)
        codes[later] = readers[later / kSteps].codes(later % kSteps);
      uint32_t halves[2][4];
      Reader::decode(codes[i], lookups[i], i % kSteps, halves);
      use(i / kSteps, i % kSteps, halves);
    }
  }

  // Each step is dequantized while the tensor cores work on the one before.
  __device__ void multiply_keys(Scores& scores) const {
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) squad_.full[cursor(tile).stage].wait(cursor(tile).phase);
    float products[kTiles][Config::kTerms * kRows / 2] = {};
    ptx::pin(products);
    for_each_step<Config::kKeyDim / 64>(false, [&](int tile, int step, uint32_t (&halves)[2][4]) {
      ptx::pin(halves);
      ptx::wgmma_fence();
#pragma unroll
      for (int half = 0; half < 2; ++half)
        ptx::wgmma<DType::kE4M3>(products[tile], halves[half], crew_.queries.columns(2 * step + half));
      ptx::wgmma_commit();
      if (Config::kMla && tile == 0 && step == 0) {
        thread_.sync_squad();  // all have read the last round's values
        if constexpr (kEmptiesAtOnce) free_stages();
      }
      if (Config::kMla && step < Config::kValueDim / 64) store_values(tile, step, halves);
      ptx::wgmma_wait<1>();
    });
    ptx::wgmma_wait<0>();
    ptx::pin(products);
#pragma unroll
    for (int i = 0; i < kTiles * kRows / 2; ++i) {
      const int own = i % (kRows / 2);
      const float* terms = products[i / (kRows / 2)] + own;
      const float2 factors = thread_.pair_of(crew_.factors, own / 4);
      at(scores, i) = __fmul_rn(Config::kTerms == 2 ? terms[0] + terms[kRows / 2] : terms[0],
                                i % 2 == 0 ? factors.x : factors.y);
    }
  }

  __device__ void transpose_values() const {
    for_each_step<Config::kValueDim / 64>(
        true, [&](int tile, int step, uint32_t (&halves)[2][4]) { store_values(tile, step, halves); });
  }

  __device__ void mask(Scores& scores, const common::Task& task, int round_key) const {
    const Thread thread = thread_.fresh();
    const int own_key =
        round_key + common::kTileKeys * kTiles * thread.member() + Reader::key_of(thread.warp, thread.lane);
    const auto place = [&](int i) {
      const int own = i % (kRows / 2);
      return int2{task.row_begin + thread.seen_row(own / 4 * 2 + own % 2),
                  own_key + i / (kRows / 2) * common::kTileKeys + own / 2 % 2 * 8};
    };
    if (problem_.has_tree()) {
      common::mask_by_tree(reinterpret_cast<float (&)[kTiles * kRows / 2]>(scores), problem_, task.item,
                           place);
    } else {
#pragma unroll
      for (int key = 0; key < 2 * kTiles; ++key) {
        const int first = key / 2 * kRows / 2 + key % 2 * 2;
        const KeyRange seeing = problem_.rows_seeing(task.item, place(first).y);
#pragma unroll
        for (int row = 0; row < Thread::kSeenRows; ++row) {
          const int i = first + row / 2 * 4 + row % 2;
          if (!seeing.holds(place(i).x)) at(scores, i) = -kInfinity;
        }
      }
    }
    if (own_key == 0 && problem_.residuals) {
#pragma unroll
      for (int row = 0; row < Thread::kSeenRows; ++row) {
        float& score = scores[0][row / 2 * 4 + row % 2];
        if (score == -kInfinity) crew_.first_scores[thread.seen_row(row)] = -kInfinity;
        score = -kInfinity;
      }
    }
    __syncwarp();
  }

  __device__ void share_maxes(const Scores& scores) const {
    Pack<float, Thread::kSeenRows> largest;
#pragma unroll
    for (int row = 0; row < Thread::kSeenRows; ++row) {
      const int i = row / 2 * 4 + row % 2;
      largest.at[row] = fmaxf(scores[0][i], scores[0][i + 2]);
#pragma unroll
      for (int tile = 1; tile < kTiles; ++tile)
        largest.at[row] = fmaxf(largest.at[row], fmaxf(scores[tile][i], scores[tile][i + 2]));
    }
    const auto kept = thread_.reduce(largest, common::Larger{});
    memcpy(&squad_.by_warp[thread_.squad_warp()][thread_.seen_row(thread_.first_kept(Thread::kSeenRows))],
           &kept, sizeof(kept));
  }

  // A round's largest probability is exactly 2^8, unless it is too small beside earlier ones to count. Every
  // warp writes the same values, and so need not wait for another.
  __device__ void choose_references(Sums& sums) const {
    constexpr float kTop = 8;
    constexpr float kMostBelow = 40;  // which bounds the sums
    using Own = Pack<float, Thread::kOwnRows>;
    const auto own_of = [&](float* by_row) -> Own& {
      return reinterpret_cast<Own&>(by_row[thread_.own_row(0)]);
    };
    Own maxes[4 * Config::kSquad];
#pragma unroll
    for (int warp = 0; warp < 4 * Config::kSquad; ++warp) maxes[warp] = own_of(squad_.by_warp[warp]);
    Own references;
    Own rescales;
#pragma unroll
    for (int i = 0; i < Thread::kOwnRows; ++i) {
      auto& own = sums.own[i];
      float largest = own.max_logit - kMostBelow;
#pragma unroll
      for (const Own& of_warp : maxes) largest = fmaxf(largest, of_warp.at[i]);
      references.at[i] = __fadd_ru(largest, -kTop);
      rescales.at[i] = ptx::exp2(own.reference - references.at[i]);
      own = {references.at[i], fmaxf(own.max_logit, largest)};
    }
    own_of(squad_.references) = references;
    own_of(squad_.rescales) = rescales;
    __syncwarp();
  }

  __device__ Totals write_probs(const Scores& scores) const {
    Totals totals;
    constexpr int kAtOnce = std::min(kRows / 8, 4);
#pragma unroll
    for (int first = 0; first < kRows / 8; first += kAtOnce) {
      uint32_t words[kTiles][kAtOnce];
#pragma unroll
      for (int octet = first; octet < first + kAtOnce; ++octet) {
        const float2 two = thread_.pair_of(squad_.references, octet);
        float2 sums;
#pragma unroll
        for (int tile = 0; tile < kTiles; ++tile) {
          const float* own = scores[tile] + 4 * octet;
          const float probs[] = {ptx::exp2(own[0] - two.x), ptx::exp2(own[2] - two.x),
                                 ptx::exp2(own[1] - two.y), ptx::exp2(own[3] - two.y)};
          words[tile][octet - first] = ptx::fp32_to_e4m3(probs);
          const float2 more{probs[0] + probs[1], probs[2] + probs[3]};
          sums = tile == 0 ? more : float2{sums.x + more.x, sums.y + more.y};
        }
        totals.at[octet] = common::pack<DType::kFloat16>(sums.x, sums.y);
      }
#pragma unroll
      for (int tile = 0; tile < kTiles; ++tile) {
        auto& rows = squad_.round.probs.pairs[sixteenth(tile)];
        ptx::store_matrices_transposed(ptx::shared_address(rows[8 * first + thread_.lane % (8 * kAtOnce)]),
                                       words[tile]);
      }
    }
    return totals;
  }

  __device__ void add_totals(Sums& sums, const Totals& totals) const {
    const float2 round = common::unpack<DType::kFloat16>(
        kRows == 64 ? totals.at[0] : thread_.reduce(totals, common::plus).at[0]);
    const float2 two = thread_.pair_of(squad_.rescales, thread_.summed_octet());
    sums.totals = {fmaf(sums.totals.x, two.x, round.x), fmaf(sums.totals.y, two.y, round.y)};
  }

  // Each batch of channels is added to the sums while the tensor cores work on the next, as registers allow.
  __device__ void multiply_values(Sums& sums, const Totals& totals) const {
    constexpr int kAtOnce = std::clamp(32 / kRows, 1, Config::kBlocks);
    constexpr int kBatches = Config::kBlocks / kAtOnce;
    constexpr int kSteps = Config::kRoundKeys / 32;
    constexpr int kLag = kHasRoom ? 1 : 0;
    const auto& round = squad_.round;
    const ptx::Matrix values = round.values.columns(0).from_row(64 * Config::kBlocks * thread_.member());
    const auto rescales = thread_.for_sums(squad_.rescales);
    uint32_t probs[kSteps][4] = {};
    if constexpr (!Config::kTransposesSums) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const auto& rows = round.probs.pairs[2 * step + thread_.lane / 16];
        ptx::load_matrices(probs[step],
                           ptx::shared_address(rows[16 * (thread_.warp % 4) + thread_.lane % 16]));
      }
    }
    const auto multiply = [&]<bool kFresh>(float (&product)[kRows / 2], int block, int step) {
      const ptx::Matrix channels = values + 32 * Config::kValueDim * step + 1024 * block;
      if constexpr (Config::kTransposesSums) {
        ptx::wgmma<DType::kE4M3, false, kFresh>(product, channels, round.probs.columns(step));
      } else {
        ptx::wgmma<DType::kE4M3, false, kFresh>(product, probs[step], channels);
      }
    };
    // Reusing these keeps ptxas from starting more batches than there are registers for.
    float products[kLag + 1][kAtOnce][kRows / 2] = {};
#pragma unroll
    for (int batch = 0; batch < kBatches + kLag; ++batch) {
      if (batch < kBatches) {
        auto& fresh = products[batch % (kLag + 1)];
        ptx::wgmma_fence();
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i)
          multiply.template operator()<true>(fresh[i], kAtOnce * batch + i, 0);
#pragma unroll
        for (int i = kAtOnce; i < kAtOnce * kSteps; ++i)
          multiply.template operator()<false>(fresh[i % kAtOnce], kAtOnce * batch + i % kAtOnce, i / kAtOnce);
        ptx::wgmma_commit();
      }
      if (batch == 0) add_totals(sums, totals);
      const int done = batch - kLag;
      if (done < 0) continue;
      batch < kBatches ? ptx::wgmma_wait<kLag>() : ptx::wgmma_wait<0>();
      auto& ready = products[done % (kLag + 1)];
      ptx::pin(ready);
#pragma unroll
      for (int block = 0; block < kAtOnce; ++block) {
        auto& out = sums.out[kAtOnce * done + block];
#pragma unroll
        for (int i = 0; i < kRows / 2; ++i)
          out[i] = fmaf(out[i], Thread::of_sum(rescales, i), ready[block][i]);
        ptx::pin(out);
      }
    }
  }

  const Problem& problem_;
  typename Config::Stage* stages_;
  typename Config::Crew& crew_;
  typename Config::Squad& squad_;
  const Tables<Config::kFormat>* tables_;
  const Thread thread_;
  common::RingCursor<> ring_;  // at the warpgroup's first tile of the round
};

}  // namespace latens::sm90
