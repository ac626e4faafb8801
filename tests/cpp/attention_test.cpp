// The C++ API's life cycle. The Python tests cover the numerics in depth.
#include "fixture.h"

namespace latens::test {
namespace {

class Attention : public Fixture {
 protected:
  // Compares one token's heads with float64 attention over the first `keys` keys of `request`.
  void expect_token(int token, int request, int keys) {
    for (int row = token * kHeads; row < (token + 1) * kHeads; ++row) {
      const float* q = &elements<float>(operands.q)[row * (kLatent + kRope)];
      std::vector<double> out(kLatent);
      double sum = 0;
      for (int key = 0; key < keys; ++key) {
        const int page =
            elements<int>(batch.page_table)[request * batch.page_table.strides[0] + key / kPageSize];
        const int slot = page * kPageSize + key % kPageSize;
        const float* latent = &elements<float>(latents)[slot * kLatent];
        const double dot =
            std::inner_product(q, q + kLatent, latent, 0.0) +
            std::inner_product(q + kLatent, q + kLatent + kRope, &elements<float>(ropes)[slot * kRope], 0.0);
        const double weight = std::exp(kScale * dot);
        sum += weight;
        for (int i = 0; i < kLatent; ++i) out[i] += weight * latent[i];
      }
      for (int i = 0; i < kLatent; ++i) {
        ASSERT_NEAR(elements<float>(operands.out)[row * kLatent + i], keys > 0 ? out[i] / sum : 0, 1e-4)
            << row;
      }
      const float lse = elements<float>(operands.lse)[row];
      ASSERT_TRUE(keys > 0 ? std::abs(lse - std::log(sum)) < 1e-3 : lse == -kInfinity) << row;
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
  ASSERT_EQ(plan.kernels().size(), 1);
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

TEST_F(Attention, AnEmptyBatchSucceeds) {
  use_tokens(0);
  batch = {blank(DType::kInt32, {0, 4}), ints({})};
  EXPECT_NO_THROW(initialized_plan().run(operands));
}

}  // namespace
}  // namespace latens::test
