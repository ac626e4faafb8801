// The decode kernel's mainloop, for few query rows. It is transposed: S^T = K Q^T, then O^T += V^T P^T. Keys
// fill the 64-row side of wgmma, so nothing is padded to 64 heads. Each warpgroup is a consumer with its own
// ring of stages, which a producer warp of its own keeps full.
#pragma once

#include <functional>

#include "cuda/common/attention/rows.cuh"
#include "cuda/sm90/attention/decode/stage.cuh"

namespace latens::sm90 {

// A type, because nvcc cannot launch a kernel whose template argument is a struct value. More consumers in a
// block hide the dequantization's latency, and fewer leave fewer splits to merge.
template <Format kFormat_, class Shape_, int kRows_, int kConsumers_>
struct DecodeConfig {
  static constexpr Format kFormat = kFormat_;
  using Shape = Shape_;
  static constexpr int kDim = Shape::kGeometry.nope_dim();
  static constexpr int kRows = kRows_;
  static constexpr int kConsumers = kConsumers_;
  // The consumers that share a task, and take its tiles in turn. A latent's partial results are large, so a
  // block sums its own, where its stages leave room.
  static constexpr int kCrew = Shape::kGeometry.is_latent() && kFormat != Format::kFP8Block ? kConsumers : 1;
};

template <class Config>
class DecodeConsumer {
  static constexpr Format kFormat = Config::kFormat;
  static constexpr Format kRopeFormat = common::rope_format(kFormat);
  static constexpr DType kType = common::operand_type(kFormat);
  using Shape = typename Config::Shape;
  static constexpr int kDim = Config::kDim;
  static constexpr int kRope = Shape::kGeometry.rope_dim;
  static constexpr int kRows = Config::kRows;
  static constexpr int kCrew = Config::kCrew;
  static constexpr int kColumns = kRows / 4;           // the query rows that one thread sees
  static constexpr int kStagers = std::min(kCrew, 2);  // the consumers that stage the queries
  using Values = ValueReader<kFormat, Shape>;
  using Row = common::RoundedSumRow<kFormat>;

 public:
  using Stage = sm90::Stage<kFormat, Shape>;
  static constexpr int kSums = kDim / 64 * kRows / 2;
  using FlushScratch = common::FlushScratch<4 * Config::kConsumers, kSums + kColumns * common::kRowFloats>;
  static constexpr int kRopeTerms = kRope > 0 ? 1 + int{kFormat == Format::kFP8Block} : 0;

  struct Crew {
    common::Operand<kRows, kDim + kRopeTerms * kRope> queries;
    // One consumer's sums and rows, on their way to the same threads of the next.
    static constexpr int kRelays = kCrew > 1 ? ptx::kWarpgroup : 1;
    float2 relayed_sums[kColumns][kDim / 64][kRelays];
    float2 relayed_rows[kColumns][kRelays];
    uint32_t largest_query[4 * kCrew];
  };

  struct Scratch {
    common::Operand<kRows, common::kTileKeys> probs[2];  // two, so that a tile needs only one barrier
    float2 by_warp[kRows][4];
    ptx::Barrier full[4];
    ptx::Barrier empty[4];
  };
  static constexpr int kStages =
      std::min<int>(4, (common::kSharedBytes / Config::kConsumers - sizeof(Crew) / kCrew - sizeof(Scratch)) /
                           sizeof(Stage));
  static_assert(kStages >= 2);
  static_assert(kCrew == 1 || !Row::kRounded, "the relay carries one total");

  __device__ DecodeConsumer(const Problem& problem, Stage* stages, Scratch& scratch, Crew& crew, int warp)
      : problem_(problem),
        stages_(stages),
        scratch_(scratch),
        crew_(crew),
        thread_{warp % 4},
        barrier_(warp / 4 + 1) {}

  __device__ void run(const WorkList& work, const common::Tasks& tasks, const common::Task& task) {
    common::Factors factors = common::factors_for<kFormat, Stage::kMla>(problem_, task.kv_head);
    factors.score *= power_of_two(-stage_queries(task));
    const KeyRange plain =
        problem_.seen_by_all(task.item, task.row_begin, std::min(task.row_begin + kRows, task.row_end));
    float out[kDim / 64][kRows / 2] = {};
    Row rows[kColumns];
    constexpr int kStep = kCrew * common::kTileKeys;
    common::FlushClock clock(ptx::uniform(task.item.key_begin));
    for (int key = task.item.key_begin + turn() * common::kTileKeys; key < task.item.key_end; key += kStep) {
      if (clock.is_due(key)) [[unlikely]]
        flush(work, clock, key, task.item.key_end - kStep, rows, out);
      scratch_.full[ring_.stage].wait(ring_.phase);
      Stage& stage = stages_[ring_.stage];
      KeyReader<kFormat, Shape> keys(stage, thread_);
      float scores[kRows / 2] = {};
      multiply_keys(scores, keys, factors);
      if (problem_.softcap > 0) {
#pragma unroll
        for (float& score : scores) score = common::capped(problem_, score);
      }
      if constexpr (kFormat == Format::kFP8Block) keys.convert_scales(scores);
      if (!plain.holds(key, common::kTileKeys)) mask(scores, tasks.at(task.index), key);
      softmax(scores, keys.exponents, rows, out, [&] { clock.flush_early(key, task.item.key_end); });
      multiply_values(out, stage);
      ring_.advance();
      probs_ ^= 1;
    }
    // A crew of two has no register to spare for skipping its one relay.
    const int last = kCrew > 2 ? last_turn(tasks.at(task.index).item) : kCrew - 1;
    if constexpr (kCrew > 1) reduce_crew(rows, out, last);
    if (turn() == last) finish(work, tasks.at(task.index), rows, out);
    __syncwarp();  // or ptxas takes the whole loop for divergent, and keeps no address in uniform registers
  }

 private:
  // For code that seldom runs, whose addresses should not hold registers through the mainloop.
  [[nodiscard]] __device__ Thread fresh_thread() const { return {thread_.warp, ptx::fresh_lane()}; }

  [[nodiscard]] __device__ int turn() const { return kCrew > 1 ? barrier_ - 1 : 0; }
  // Of the consumers that have tiles.
  __device__ static int last_turn(const Item& item) {
    return ptx::uniform(smaller(larger(item.key_end - item.key_begin - 1, 0) / common::kTileKeys, kCrew - 1));
  }

  __device__ void sync_crew() const { ptx::warpgroup_sync(kCrew > 1 ? kCrew + 1 : barrier_, kCrew); }

  // Accumulator i belongs to key number i / 2 % 2 and to this column, of the thread's own.
  __device__ static constexpr int column_of(int i) { return i / 4 * 2 + i % 2; }
  __device__ static int row_of(const Thread& thread, int column) {
    return column / 2 * 8 + 2 * thread.quad + column % 2;
  }

  static constexpr int kLanesPerQuery = kStagers * ptx::kWarpgroup / kRows;
  static_assert(kDim / 8 % kLanesPerQuery == 0 || kDim / 8 < kLanesPerQuery, "no lane reads past a query");

  template <Format kPart, int kRuns>
  __device__ void store_queries(uint32_t (&runs)[kRuns][4], int first_channel, int row, int lane,
                                int headroom) {
    constexpr int kPairs = common::pairs_per_word(kPart);
    auto& pairs = crew_.queries.pairs;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      if constexpr (!is_16_bit(kFormat)) common::match_keys<kPart>(runs[i], problem_.q.dtype, headroom);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        // The word of a key's codes that holds this pair.
        const unsigned word = (i * kLanesPerQuery + lane) * (4 / kPairs) + j / kPairs;
        const int octet = first_channel / 8 + word / 4 * kPairs + j % kPairs;
        if constexpr (kPart != kFormat && kRopeTerms == 2) {
          const uint2 terms = common::bf16_terms(runs[i][j]);
          pairs[octet][row][word % 4] = terms.x;
          pairs[octet + kRope / 8][row][word % 4] = terms.y;
        } else {
          pairs[octet][row][word % 4] = runs[i][j];
        }
      }
    }
  }

  // Returns the exponent of the power of two by which the queries were scaled.
  __device__ int stage_queries(const common::Task& task) {
    const Thread thread = fresh_thread();
    const unsigned index = turn() % kStagers * ptx::kWarpgroup + 32 * thread.warp + thread.lane;
    const int row = index / 8 / kLanesPerQuery * 8 + index % 8;
    const int lane = index / 8 % kLanesPerQuery;
    // Spare rows and lanes read what others do, so that no branch parts the loads.
    const QueryRow query =
        problem_.query_row(task.item, task.kv_head, std::min(task.row_begin + row, task.row_end - 1));
    const std::byte* main_from = problem_.q.at(query.token, query.head) + 16 * (lane % (kDim / 8));
    const std::byte* rope_from =
        kRope > 0 ? problem_.q_rope.at(query.token, query.head) + 16 * (lane % 8) : main_from;
    uint32_t main[ceil_div(kDim / 8, kLanesPerQuery)][4];
    uint32_t rope[ceil_div(larger(kRope / 8, 1), kLanesPerQuery)][4] = {};
    const auto load = [&]<class Word>() {
      common::load_runs<Word, 8 * kLanesPerQuery>(main, main_from);
      if constexpr (kRope > 0) common::load_runs<Word, 8 * kLanesPerQuery>(rope, rope_from);
    };
    if (common::is_aligned(main_from, 16) && common::is_aligned(rope_from, 16)) {
      load.template operator()<uint4>();
    } else {
      load.template operator()<uint16_t>();
    }
    int headroom = 0;
    if (!is_16_bit(kFormat) && problem_.q.dtype == DType::kBFloat16) {
      uint32_t* largest = crew_.largest_query;
      const uint32_t own =
          __reduce_max_sync(~0U, max(common::largest_bf16(main), common::largest_bf16(rope)));
      if (thread.lane == 0) largest[4 * turn() + thread.warp] = own;
      sync_crew();
      headroom = common::fp16_headroom(__reduce_max_sync(~0U, largest[thread.lane % (4 * kStagers)]));
    } else if (kCrew > 2) {
      sync_crew();  // a task of one tile has no relay, so its queries may still be in use
    }
    if (turn() < kStagers) {
      if (8 * lane < kDim) store_queries<kFormat>(main, 0, row, lane, headroom);
      if (kRope > 0 && 8 * lane < kRope) store_queries<kRopeFormat>(rope, kDim, row, lane, headroom);
    }
    ptx::fence_proxy_async();
    sync_crew();
    return headroom;
  }

  template <DType kOperand>
  __device__ void multiply_batch(float (&scores)[kRows / 2], uint32_t (&steps)[4][4], int first_step) const {
    ptx::pin(steps);
    ptx::wgmma_fence();
#pragma unroll
    for (int i = 0; i < 4; ++i) ptx::wgmma<kOperand>(scores, steps[i], crew_.queries.columns(first_step + i));
    ptx::wgmma_commit();
  }

  __device__ static void await(float (&scores)[kRows / 2]) {
    ptx::wgmma_wait<0>();
    ptx::pin(scores);
  }

  // Each batch is dequantized while the tensor cores work on the one before.
  __device__ void multiply_keys(float (&scores)[kRows / 2], KeyReader<kFormat, Shape>& keys,
                                const common::Factors& factors) const {
    constexpr int kBatches = kDim / 64;
    Codes<kFormat> codes = keys.template load<kFormat>(0);
    Codes<kRopeFormat> rope;
    uint32_t steps[4][4];
    // Where the latent has scales that its RoPE lacks, it is summed apart, a block at a time.
    constexpr bool kApart = common::kScalesLatent<kFormat, Stage::kMla>;
    constexpr int kBlockBatches = kFormat == Format::kFP8Block ? 2 : kBatches;
    float sums[kRows / 2] = {};
    const auto add_block = [&](int block) {
      await(sums);
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        scores[i] +=
            sums[i] * (kFormat == Format::kFP8Block ? keys.block_scale(i / 2 % 2, block) : factors.latent);
        sums[i] = 0;
      }
    };
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      keys.dequantize(steps, codes, batch);
      if (kApart && batch > 0 && batch % kBlockBatches == 0) add_block(batch / kBlockBatches - 1);
      if (batch % kBlockBatches == 0) ptx::pin(kApart ? sums : scores);
      if (batch + 1 < kBatches) {
        codes = keys.template load<kFormat>(batch + 1);
      } else if (kRope > 0) {
        rope = keys.template load<kRopeFormat>(kBatches);
      }
      multiply_batch<kType>(kApart ? sums : scores, steps, 4 * batch);
      ptx::wgmma_wait<1>();
    }
    if constexpr (kRope > 0) keys.dequantize(steps, rope, 0);
    if constexpr (kApart) {
      add_block(kBatches / kBlockBatches - 1);
      ptx::pin(scores);
    }
#pragma unroll
    for (int term = 0; term < kRopeTerms; ++term) {
      multiply_batch<common::operand_type(kRopeFormat)>(scores, steps, 4 * (kBatches + term));
    }
    await(scores);
#pragma unroll
    for (float& score : scores) score = __fmul_rn(score, factors.score);
  }

  __device__ void flush(const WorkList& work, common::FlushClock& clock, int key, int last,
                        Row (&rows)[kColumns], float (&out)[kDim / 64][kRows / 2]) const {
    common::flush(FlushScratch(work, 4 * (barrier_ - 1) + thread_.warp), clock, key, last, rows,
                  reinterpret_cast<float (&)[kSums]>(out), [](int i) { return column_of(i % (kRows / 2)); });
  }

  __device__ void mask(float (&scores)[kRows / 2], const common::Task& task, int first_key) const {
    const Thread thread = fresh_thread();
    const auto place = [&](int i) {
      return int2{task.row_begin + row_of(thread, column_of(i)),
                  first_key + 16 * thread.warp + thread.row + i / 2 % 2 * 8};
    };
    if (problem_.has_tree()) return common::mask_by_tree(scores, problem_, task.item, place);
    const KeyRange seeing[] = {problem_.rows_seeing(task.item, place(0).y),
                               problem_.rows_seeing(task.item, place(2).y)};
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) {
      if (!seeing[i / 2 % 2].holds(place(i).x)) scores[i] = -kInfinity;
    }
  }

  // Probabilities are written speculatively, with the old running maxes. The barrier after them is also a
  // reduction, which says whether any overflowed.
  template <class OnUnderflow>
  __device__ void softmax(const float (&scores)[kRows / 2], const int (&exponents)[2], Row (&rows)[kColumns],
                          float (&out)[kDim / 64][kRows / 2], OnUnderflow on_underflow) {
    float probs[kRows / 2];
    uint32_t pairs[kRows / 4];
    const auto write_probs = [&] {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) probs[i] = rows[column_of(i)].prob(scores[i]);
#pragma unroll
      for (int i = 0; i < kRows / 4; ++i) pairs[i] = common::pack<kType>(probs[2 * i], probs[2 * i + 1]);
      auto& octet = scratch_.probs[probs_].pairs[2 * thread_.warp + thread_.lane / 8 % 2];
#pragma unroll
      for (int i = 0; i < kRows / 8; ++i) {
        ptx::store_matrices_transposed(ptx::shared_address(octet[8 * i + thread_.lane % 8]),
                                       {pairs[2 * i], pairs[2 * i + 1]});
      }
      ptx::fence_proxy_async();
    };
    bool outgrown = false;
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) outgrown |= rows[column_of(i)].outgrown_by(scores[i]);
    write_probs();
    if (ptx::warpgroup_sync_any(barrier_, outgrown)) {
      if (raise_running_maxes(scores, rows, out)) on_underflow();
      write_probs();
      ptx::warpgroup_sync(barrier_);
    }
#pragma unroll
    for (int i = 0; i < kRows / 4; ++i) {
      const float2 rounded = common::unpack<kType>(pairs[i]);
      const float inverse = power_of_two(-exponents[i % 2]);
      rows[column_of(2 * i)].template add<kFormat>(probs[2 * i], rounded.x, inverse);
      rows[column_of(2 * i + 1)].template add<kFormat>(probs[2 * i + 1], rounded.y, inverse);
    }
  }

  // Returns whether any row's spread exceeds FP16's range.
  __device__ bool raise_running_maxes(const float (&scores)[kRows / 2], Row (&rows)[kColumns],
                                      float (&out)[kDim / 64][kRows / 2]) {
    const Thread thread = fresh_thread();
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const int i = column / 2 * 4 + column % 2;
      const float largest = common::across_lanes<4, 32>(fmaxf(scores[i], scores[i + 2]), common::Larger{});
      if (thread.row == 0) scratch_.by_warp[row_of(thread, column)][thread.warp].x = largest;
    }
    ptx::warpgroup_sync(barrier_);
    bool underflows = false;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const int i = column / 2 * 4 + column % 2;
      const float2* warps = scratch_.by_warp[row_of(thread, column)];
      const auto spread = common::ScoreSpread::of(warps[0].x, warps[1].x, warps[2].x, warps[3].x);
      const float rescale = rows[column].raise(spread);
      underflows |= spread.exceeds_range();
#pragma unroll
      for (auto& block : out) {
        block[i] *= rescale;
        block[i + 2] *= rescale;
      }
    }
    return Row::kUnderflows && __any_sync(~0U, underflows);
  }

  __device__ void multiply_values(float (&out)[kDim / 64][kRows / 2], Stage& stage) {
    constexpr int kBatches = 2 * Values::kGroups;
    Values values(stage, thread_);
    typename Values::Batch codes = values.load(0, 0);
    const ptx::Matrix probs = scratch_.probs[probs_].columns(0);
    ptx::pin(out);
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      const int half = batch / Values::kGroups;
      const int group = batch % Values::kGroups;
      uint32_t fragments[Values::kSlices][4];
      if (group == 0) values.read_scales(half);
      values.dequantize(fragments, codes, group);
      if (batch + 1 < kBatches)
        codes = values.load((batch + 1) / Values::kGroups, (batch + 1) % Values::kGroups);
      ptx::pin(fragments);
      ptx::wgmma_fence();
#pragma unroll
      for (int i = 0; i < Values::kSlices; ++i) {
        ptx::wgmma<kType>(out[Values::kSlices / 2 * group + i / 2], fragments[i],
                          probs + (2 * half + i % 2) * 32 * kRows);
      }
      ptx::wgmma_commit();
      if (batch + 1 < kBatches) ptx::wgmma_wait<1>();
    }
    __syncwarp();
    if (thread_.lane == 0) scratch_.empty[ring_.stage].arrive();
    ptx::wgmma_wait<0>();
    ptx::pin(out);
  }

  // Leaves the crew's sums with consumer `last`. Each adds those of the one before to its own.
  __device__ void reduce_crew(Row (&rows)[kColumns], float (&out)[kDim / 64][kRows / 2], int last) {
    const int thread = ptx::fresh_thread() % ptx::kWarpgroup;
#pragma unroll 1
    for (int giver = 0; giver < last; ++giver) {
      if (turn() == giver) {
#pragma unroll
        for (int column = 0; column < kColumns; ++column) {
          crew_.relayed_rows[column][thread] = {rows[column].running_max, rows[column].total};
          const int i = column / 2 * 4 + column % 2;
#pragma unroll
          for (int block = 0; block < kDim / 64; ++block)
            crew_.relayed_sums[column][block][thread] = {out[block][i], out[block][i + 2]};
        }
      }
      sync_crew();
      if (turn() != giver + 1) continue;
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const float2 given = crew_.relayed_rows[column][thread];
        const auto [own, other] = rows[column].absorb({given.x, given.y});
        const int i = column / 2 * 4 + column % 2;
#pragma unroll
        for (int block = 0; block < kDim / 64; ++block) {
          const float2 sums = crew_.relayed_sums[column][block][thread];
          out[block][i] = fmaf(out[block][i], own, sums.x * other);
          out[block][i + 2] = fmaf(out[block][i + 2], own, sums.y * other);
        }
      }
    }
  }

  // This runs once for a task, so each branch that it takes misses the instruction cache. It therefore
  // decides once for all rows.
  __device__ void finish(const WorkList& work, const common::Task& task, Row (&rows)[kColumns],
                         const float (&out)[kDim / 64][kRows / 2]) {
    const Thread thread{ptx::fresh_thread() / 32 % 4, ptx::fresh_lane()};
    const float out_factor = common::factors_for<kFormat, Stage::kMla>(problem_, task.kv_head).out;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      Row& row = rows[column];
      row.reduce([](float part) { return common::across_lanes<4, 32>(part, std::plus{}); });
      if (thread.row == 0)
        scratch_.by_warp[row_of(thread, column)][thread.warp] = {row.total, row.exact_total};
    }
    ptx::warpgroup_sync(barrier_);
    const auto index_of = [&](int column) { return task.row_begin + row_of(thread, column); };
    float factors[kColumns];
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      const float2* warps = scratch_.by_warp[row_of(thread, column)];
      rows[column].total = (warps[0].x + warps[1].x) + (warps[2].x + warps[3].x);
      rows[column].exact_total = (warps[0].y + warps[1].y) + (warps[2].y + warps[3].y);
      factors[column] = out_factor;
    }
    if (problem_.sinks != nullptr) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        const int index = smaller(index_of(column), task.row_end - 1);
        factors[column] *= rows[column].add_sink(problem_.sink(task.item, task.kv_head, index));
      }
    }
    const int own_column = 8 * thread.warp + thread.row;  // whose lse this thread writes
    Row own;
#pragma unroll
    for (int column = 0; column < kColumns; ++column) {
      factors[column] *= rows[column].normalizer();
      own.take_if(column == own_column, rows[column]);
    }
    const float lse = own.lse();
    const auto store = [&]<DType kOut, bool kAligned>(auto destination) {
#pragma unroll
      for (int column = 0; column < kColumns; ++column) {
        if (index_of(column) >= task.row_end) break;
        common::store_runs_as<kOut, kAligned, kDim / 32 / Values::kRun, Values::kRun>(
            destination(index_of(column)).out, Values::first_channel(thread), Values::kRunStride,
            [&](int run, int i) {
              const int slice = run * Values::kRun + i;
              return out[slice / 2][column / 2 * 4 + slice % 2 * 2 + column % 2] * factors[column];
            });
      }
      if (own_column < kColumns && index_of(own_column) < task.row_end)
        destination(index_of(own_column)).write_lse(lse);
    };
    if (task.item.partial != kWhole) {
      return store.template operator()<DType::kFloat32, true>([&](int index) {
        return problem_.partial(work, task.item.partial + index - task.item.row_begin, task.kv_head);
      });
    }
    const Rows& whole = problem_.out;
    common::with_output<Values::kRun>(whole.dtype, whole.address_bits(), [&]<DType kOut, bool kAligned>() {
      store.template operator()<kOut, kAligned>(
          [&](int index) { return problem_.result(problem_.query_row(task.item, task.kv_head, index)); });
    });
  }

  const Problem& problem_;
  Stage* stages_;
  Scratch& scratch_;
  Crew& crew_;
  const Thread thread_;
  const int barrier_;
  common::RingCursor<kStages> ring_;
  int probs_ = 0;
};

}  // namespace latens::sm90
