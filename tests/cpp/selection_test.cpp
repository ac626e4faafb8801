// The selection API on plain views, with workspaces of exactly the size that it asks for.
#include "fixture.h"

namespace latens::test {
namespace {

class Selection : public Fixture {
 protected:
  static constexpr int kDim = 24;
  static constexpr int kPositions = kSlots / kRequests;
  static constexpr int kBlock = 10;
  static constexpr int kBlocks = ceil_div(kPositions, kBlock);
  static constexpr int kK = 4;

  double product(int request, int head, int key) {
    const int page = elements<int>(batch.page_table)[(request * kPositions + key) / kPageSize];
    const auto query = elements<float>(q).subspan((request * kHeads + head) * kDim, kDim);
    const auto row = elements<float>(keys.k).subspan((page * kPageSize + key % kPageSize) * kDim, kDim);
    return std::inner_product(query.begin(), query.end(), row.begin(), 0.0);
  }

  static void expect_near(float score, double expected) {
    EXPECT_TRUE(score == expected || std::abs(score - expected) < 1e-4) << score << " for " << expected;
  }

  void expect_topk(const Tensor& chosen, const Tensor& scores, const Tensor& lengths, Keep keep) {
    Tensor expected = chosen;
    expected.data = blank(DType::kInt32, {std::ssize(elements<int>(chosen))}).data;
    topk(scores, kK, lengths, keep, expected, workspace_of(workspace_size(scores, kK)));
    EXPECT_TRUE(std::ranges::equal(elements<int>(chosen), elements<int>(expected)));
  }

  Tensor q = gaussian({kRequests, kHeads, kDim});
  KVCache keys{.k = gaussian({kPages, kPageSize, 1, kDim}), .v = {}, .format = Format::kFP32};
};

TEST_F(Selection, Blocks) {
  const BlockIndexer indexer{q, keys, kBlock};
  const Tensor scores = blank(DType::kFloat32, {kRequests, kHeads, kBlocks});
  block_scores(indexer, batch, scores, workspace_of(workspace_size(indexer, batch)));
  for (int row = 0; row < kRequests * kHeads; ++row) {
    std::vector<double> expected(kBlocks, -kInfinity);
    for (int key = 0; key < elements<int>(batch.kv_lens)[row / kHeads]; ++key) {
      expected[key / kBlock] = std::max(expected[key / kBlock], product(row / kHeads, row % kHeads, key));
    }
    for (int block = 0; block < kBlocks; ++block)
      expect_near(elements<float>(scores)[row * kBlocks + block], expected[block]);
  }
  const Tensor chosen = blank(DType::kInt32, {kRequests, kHeads, kK});
  select_blocks(indexer, batch, kK, kHeads, {1, 1}, chosen, workspace_of(workspace_size(indexer, batch, kK)));
  expect_topk(chosen, scores, ints({26, 0, 8}), {1, 1});
}

TEST_F(Selection, Tokens) {
  const TokenIndexer indexer{q, gaussian({kRequests, kHeads}), keys};
  const Tensor scores = blank(DType::kFloat32, {kRequests, kPositions});
  token_scores(indexer, batch, scores, workspace_of(workspace_size(indexer, batch)));
  for (int index = 0; index < kRequests * kPositions; ++index) {
    const auto [request, key] = std::div(index, kPositions);
    double expected = key < elements<int>(batch.kv_lens)[request] ? 0 : -kInfinity;
    for (int head = 0; head < kHeads; ++head) {
      expected += elements<float>(indexer.weights)[request * kHeads + head] *
                  std::max(product(request, head, key), 0.0);
    }
    expect_near(elements<float>(scores)[index], expected);
  }
  const Tensor chosen = blank(DType::kInt32, {kRequests, kK});
  select_tokens(indexer, batch, kK, chosen, workspace_of(workspace_size(indexer, batch, kK)));
  expect_topk(chosen, scores, {}, {});
}

TEST_F(Selection, Mxfp4KeysScoreAsTheValuesThatTheyHold) {
  constexpr int kWide = 96;
  const KVCache coded{.k = blank(DType::kUInt8, {kPages, kPageSize, 1, kWide / 2}),
                      .v = {},
                      .format = Format::kMXFP4,
                      .k_block_scales = blank(DType::kUInt8, {kPages, kPageSize, 1, kWide / 32})};
  std::vector<int> slots(kSlots);
  std::iota(slots.begin(), slots.end(), 0);
  append(coded, gaussian({kSlots, 1, kWide}), {}, ints(slots));
  keys.k = blank(DType::kFloat32, {kPages, kPageSize, 1, kWide});
  read(coded, ints(slots), {keys.k.data, DType::kFloat32, Device::cpu(), {kSlots, 1, kWide}}, {});
  q = gaussian({kRequests, kHeads, kWide});
  const Tensor weights = gaussian({kRequests, kHeads});
  const auto scores_of = [&](const KVCache& cache) {
    const TokenIndexer indexer{q, weights, cache};
    const Tensor scores = blank(DType::kFloat32, {kRequests, kPositions});
    token_scores(indexer, batch, scores, workspace_of(workspace_size(indexer, batch)));
    return elements<float>(scores);
  };
  EXPECT_TRUE(std::ranges::equal(scores_of(coded), scores_of(keys)));
}

TEST_F(Selection, AShortWorkspaceIsRefusedWithTheSize) {
  const BlockIndexer indexer{q, keys};
  const std::size_t bytes = workspace_size(indexer, batch, kK);
  const Tensor chosen = ints(std::vector(kRequests * kK, 7));
  try {
    select_blocks(indexer, batch, kK, 1, {}, {chosen.data, DType::kInt32, Device::cpu(), {kRequests, 1, kK}},
                  workspace_of(bytes - 1));
    ADD_FAILURE() << "no error";
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("at least " + std::to_string(bytes) + " bytes"),
              std::string::npos);
  }
  EXPECT_EQ(std::ranges::count(elements<int>(chosen), 7), kRequests * kK);
}

}  // namespace
}  // namespace latens::test
