// The C++ API's life cycle. The Python tests cover the numerics in depth.
#include "fixture.h"

namespace latens::test {
namespace {

class Attention : public Fixture {
 protected:
  // Compares one token's heads with float64 attention over the first `keys` keys of `request`.
  void expect_token(int token, int request, int keys) {
    std::vector<int> seen(keys);
    std::iota(seen.begin(), seen.end(), 0);
    expect_keys(token, request, seen);
  }

  void expect_keys(int token, int request, const std::vector<int>& keys) {
    for (int row = token * kHeads; row < (token + 1) * kHeads; ++row) {
      const float* q = &elements<float>(operands.q)[row * (kLatent + kRope)];
      std::vector<double> out(kLatent);
      double sum = operands.sinks ? std::exp(elements<float>(operands.sinks)[row % kHeads]) : 0;
      for (const int key : keys) {
        const int page =
            elements<int>(batch.page_table)[request * batch.page_table.strides[0] + key / kPageSize];
        const int slot = page * kPageSize + key % kPageSize;
        const float* latent = &elements<float>(latents)[slot * kLatent];
        const double dot =
            std::inner_product(q, q + kLatent, latent, 0.0) +
            std::inner_product(q + kLatent, q + kLatent + kRope, &elements<float>(ropes)[slot * kRope], 0.0);
        const double cap = operands.softcap.value_or(0);
        const double weight = std::exp(cap > 0 ? cap * std::tanh(kScale * dot / cap) : kScale * dot);
        sum += weight;
        for (int i = 0; i < kLatent; ++i) out[i] += weight * latent[i];
      }
      for (int i = 0; i < kLatent; ++i) {
        ASSERT_NEAR(elements<float>(operands.out)[row * kLatent + i], sum > 0 ? out[i] / sum : 0, 1e-4)
            << row;
      }
      const float lse = elements<float>(operands.lse)[row];
      ASSERT_TRUE(sum > 0 ? std::abs(lse - std::log(sum)) < 1e-3 : lse == -kInfinity) << row;
    }
  }

  void expect_decode(int requests = kRequests) {
    for (int request = 0; request < requests; ++request) {
      expect_token(request, request, elements<int>(batch.kv_lens)[request]);
    }
  }
};

TEST_F(Attention, EveryFormatAndSplitModeRunsInAWorkspaceOf0xFF) {
  const std::vector<PlanOptions> modes{{}, {.splits = {4}}, {.splits = {3, 1, 1024}}, {.invariant = true}};
  for (const Format format :
       {Format::kBF16, Format::kFP16, Format::kFP32, Format::kFP8, Format::kFP8Block, Format::kNVFP4}) {
    use_format(format);
    for (const PlanOptions& options : modes) {
      use_tokens(kRequests);
      attention(operands, batch, options, workspace_of(workspace_size(operands, batch, options)));
      expect_decode();
      use_tokens(kRequests);
      initialized_plan(options).run(operands);
      expect_decode();
    }
  }
}

TEST_F(Attention, APlanDescribesItselfBeforeItHasResultsOrAScale) {
  const Operands shapes{.q = operands.q, .cache = operands.cache};
  EXPECT_EQ(Plan::why_not(shapes, batch), std::nullopt);
  Plan plan(shapes, batch);
  EXPECT_GE(plan.occupancy().blocks, 1);
  ASSERT_EQ(plan.kernels().size(), 2);  // the second is for shared prefixes
  EXPECT_TRUE(plan.kernels().front().starts_with("cpu"));

  plan.initialize(workspace_of(plan.workspace_size()), batch);
  const Plan moved = std::move(plan);
  moved.run(operands);
  expect_decode();
}

TEST_F(Attention, UpdateCopiesWhatItNeeds) {
  Plan plan = initialized_plan();
  batch.kv_lens = ints({1, 200, 17});
  const Batch fleeting{blank(DType::kInt32, {kRequests, kPages / kRequests}), ints({1, 200, 17})};
  std::ranges::reverse(elements<int>(batch.page_table));
  std::ranges::copy(elements<int>(batch.page_table), elements<int>(fleeting.page_table).begin());
  plan.update(fleeting);
  std::ranges::fill(elements<int>(fleeting.page_table), -1);
  std::ranges::fill(elements<int>(fleeting.kv_lens), -1);
  plan.run(operands);
  expect_decode();
}

TEST_F(Attention, ASmallerBatchLeavesPaddingEmptyAndMayBringFewerTokens) {
  Plan plan = initialized_plan();
  batch.page_table.shape = {1, 2};
  batch.kv_lens = ints({20});
  plan.update(batch);
  plan.run(operands);
  expect_decode(1);
  expect_token(1, 0, 0);
  expect_token(2, 0, 0);

  use_tokens(1);
  plan.run(operands);
  expect_decode(1);
}

TEST_F(Attention, APlanServesAnotherLayersCache) {
  const Plan plan = initialized_plan();
  use_format(Format::kFP32);
  plan.run(operands);
  expect_decode();
}

TEST_F(Attention, AMixedBatchIsCausal) {
  use_tokens(40);
  batch.kv_lens = ints({100, 9, 2});
  batch.query_starts = ints({0, 34, 34, 39});
  initialized_plan().run(operands);
  for (int token = 0; token < 34; ++token) expect_token(token, 0, 100 - 34 + token + 1);
  for (int token = 0; token < 5; ++token) expect_token(34 + token, 2, std::max(0, 2 - 5 + token + 1));
  expect_token(39, 0, 0);
}

TEST_F(Attention, TheQuerysPartsMayBeSeparateAndLseMayBeLeftOut) {
  Operands split = operands;
  split.q.shape[2] = kLatent;
  split.q_rope = blank(DType::kFloat32, {kRequests, kHeads, kRope});
  for (int row = 0; row < kRequests * kHeads; ++row) {
    std::ranges::copy(elements<float>(operands.q).subspan(row * (kLatent + kRope) + kLatent, kRope),
                      &elements<float>(split.q_rope)[row * kRope]);
  }
  const Plan plan = initialized_plan({.splits = {2}});
  plan.run(split);
  expect_decode();

  split.lse = {};
  std::ranges::fill(elements<float>(split.out), 9.0F);
  plan.run(split);
  expect_decode();
}

TEST_F(Attention, MergeJoinsTwoHalvesOfTheKeys) {
  const Tensor whole_table = batch.page_table;
  std::vector<Tensor> outs;
  std::vector<Tensor> lses;
  for (const auto& [first_page, lengths] : {std::pair{0, ints({128, 0, 77})}, {8, ints({128, 0, 0})}}) {
    Batch half{whole_table, lengths};
    half.page_table.data = &elements<int>(whole_table)[first_page];
    half.page_table.shape[1] = 8;
    Operands part = operands;
    part.out = outs.emplace_back(blank(DType::kFloat32, {kRequests, kHeads, kLatent}));
    part.lse = lses.emplace_back(blank(DType::kFloat32, {kRequests, kHeads}));
    attention(part, half, {}, workspace_of(workspace_size(part, half)));
  }
  latens::merge(outs, lses, operands.out, operands.lse);
  expect_decode();
}

TEST_F(Attention, ASoftcapAndSinksCountOnceAcrossSplits) {
  operands.softcap = 3.0F;
  operands.sinks = gaussian({kHeads});
  initialized_plan({.splits = {3}}).run(operands);
  expect_decode();
}

TEST_F(Attention, AWindowOnAShardReadsNoEntryBeforeIt) {
  // Rank 1 holds positions 4 to 7, 12 to 15, and so on. Of 493 to 502, those are its keys 245 to 250.
  batch.kv_lens = ints({503, 0, 3});
  Batch with_garbage = batch;
  with_garbage.page_table = blank(DType::kInt32, {kRequests, kPages / kRequests});
  elements<int>(with_garbage.page_table)[15] = elements<int>(batch.page_table)[15];
  Operands with_sinks = operands;  // which only rank 0 counts
  with_sinks.sinks = gaussian({kHeads});
  const PlanOptions options{.window = 10, .shard = {.rank = 1, .world = 2, .interleave = 4}};
  attention(with_sinks, with_garbage, options, workspace_of(workspace_size(operands, batch, options)));
  expect_keys(0, 0, {245, 246, 247, 248, 249, 250});
  expect_keys(1, 1, {});
  expect_keys(2, 2, {});
}

TEST_F(Attention, ATreesWindowFollowsDepth) {
  use_tokens(4);
  batch.kv_lens = ints({104, 0, 0});
  batch.query_starts = ints({0, 4, 4, 4});
  // Tokens 1 and 2 are children of 0, and 3 of 1. The spare column stays 0xFF.
  operands.tree_mask = blank(DType::kBool, {4, 5});
  const uint8_t tree[4][4] = {{1, 0, 0, 0}, {1, 1, 0, 0}, {1, 0, 1, 0}, {1, 1, 0, 1}};
  for (int token = 0; token < 4; ++token) {
    std::ranges::copy(tree[token], &elements<uint8_t>(operands.tree_mask)[token * 5]);
  }
  initialized_plan({.window = 3}).run(operands);
  expect_keys(0, 0, {98, 99, 100});
  expect_keys(1, 0, {99, 100, 101});
  expect_keys(2, 0, {99, 100, 102});
  expect_keys(3, 0, {100, 101, 103});
}

TEST_F(Attention, UnpagedKeysAndValuesMayDifferInDimensionAndMayBeNone) {
  const Tensor values = blank(DType::kFloat32, {7, 1, 1});
  std::iota(elements<float>(values).begin(), elements<float>(values).end(), 0.0F);
  const Operands unpaged{.q = gaussian({3, 1, 8}),
                         .cache = KVCache{gaussian({7, 1, 8}), values, Format::kFP32},
                         .scale = 0.0F,
                         .out = blank(DType::kFloat32, {3, 1, 1})};
  const auto averages = [&](const Operands& given, const std::vector<int>& kv_starts) {
    const Batch packed{.query_starts = ints({0, 1, 3}), .kv_starts = ints(kv_starts)};
    attention(given, packed, {}, workspace_of(workspace_size(given, packed)));
    return std::vector(elements<float>(given.out).begin(), elements<float>(given.out).end());
  };
  EXPECT_EQ(averages(unpaged, {0, 4, 6}), (std::vector{1.5F, 4.0F, 4.5F}));

  Operands empty = unpaged;
  empty.cache = KVCache{blank(DType::kFloat32, {0, 1, 8}), blank(DType::kFloat32, {0, 1, 1}), Format::kFP32};
  EXPECT_EQ(averages(empty, {0, 0, 0}), std::vector(3, 0.0F));
}

TEST_F(Attention, AnEmptyBatchSucceeds) {
  use_tokens(0);
  batch = {blank(DType::kInt32, {0, 4}), ints({})};
  EXPECT_NO_THROW(initialized_plan().run(operands));
}

}  // namespace
}  // namespace latens::test
