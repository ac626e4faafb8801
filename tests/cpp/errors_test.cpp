// Bad input names the argument, what was expected and what came, and nothing is written.
#include <string>
#include <utility>

#include "fixture.h"

namespace latens::test {
namespace {

class Errors : public Fixture {
 protected:
  void expect_error(const std::string& message, auto call, Error::Kind kind = Error::Kind::kValue) {
    try {
      call();
      ADD_FAILURE() << "no error, but expected: " << message;
    } catch (const Error& error) {
      EXPECT_NE(std::string(error.what()).find(message), std::string::npos) << error.what();
      EXPECT_EQ(error.kind(), kind) << error.what();
    }
    EXPECT_TRUE(std::ranges::all_of(elements<float>(out_), [](float value) { return std::isnan(value); }));
  }

  // Makes one call with what `change` leaves of the arguments, and then restores them.
  void expect_refusal(const std::string& message, auto change, Error::Kind kind = Error::Kind::kValue) {
    const auto saved = std::tuple(operands, batch, options);
    change();
    expect_error(message, [&] { attention(operands, batch, options, workspace_); }, kind);
    std::tie(operands, batch, options) = saved;
  }

  PlanOptions options;

 private:
  Tensor out_ = operands.out;
  Workspace workspace_ = workspace_of(Plan(operands, batch).workspace_size());
};

TEST_F(Errors, Tensors) {
  expect_refusal("attention: q must have shape [T, H, 160], got [3, 5, 159]", [&] { --operands.q.shape[2]; });
  expect_refusal("q must have a dense", [&] { operands.q.strides[2] = 2; });
  expect_refusal("q must have no negative stride", [&] { operands.q.strides[0] = -800; });
  expect_refusal("q must point to memory", [&] { operands.q.data = nullptr; });
  expect_refusal("q must be on cpu, as the cache is, got cuda:0",
                 [&] { operands.q.device = Device::cuda(); });
  expect_refusal("rows (T * H)", [&] { operands.q.shape[0] = int64_t{1} << 40; });
  expect_refusal("out must not overlap itself", [&] { operands.out.strides[1] = kLatent - 1; });
  expect_refusal("lse must have shape [3, 5], got [2, 5]", [&] { --operands.lse.shape[0]; });
  expect_refusal("kv_lens must have shape [3], got [1]", [&] { batch.kv_lens = ints({1}); });
  expect_refusal("out must be a tensor", [&] { operands.out = {}; }, Error::Kind::kType);
  expect_refusal(
      "page_table must be int32, got int64", [&] { batch.page_table.dtype = DType::kInt64; },
      Error::Kind::kType);
  expect_error("strides must have 2 entries", [] { return Tensor(nullptr, DType::kInt32, {}, {2, 2}, {1}); });
  expect_error("axes must be from 1 to 4, got 5",
               [] { return Tensor(nullptr, DType::kInt32, {}, {1, 1, 1, 1, 1}); });
}

TEST_F(Errors, Options) {
  expect_refusal("scale must be a number, got none", [&] { operands.scale.reset(); });
  expect_refusal("scale must be finite, got inf", [&] { operands.scale = kInfinity; });
  expect_refusal("splits must be from 1 to 1024, got 0", [&] { options.splits = {0}; });
  expect_refusal("splits[1] must be from 1 to 1024, got 1025", [&] { options.splits = {1, 1025, 1}; });
  expect_refusal("one for each of the 3 requests, got 2", [&] { options.splits = {1, 1}; });
  expect_refusal("backend must be auto or cpu on cpu, got sm90", [&] { options.backend = Backend::kSm90; });
  expect_refusal("scale must be 1 in fp32, which has none, got 2", [&] { cache().scale.value = 2; });
  expect_refusal("data must have shape [pages, page_size, 192]", [&] { cache().rope_dim = 64; });
  expect_error("latent_dim must be a multiple of 64 in nvfp4, got 48",
               [] { mla_record_bytes(Format::kNVFP4, 48); });
  expect_error("format must be one with an MLA record, got mxfp4", [] { mla_record_bytes(Format::kMXFP4); });
  expect_error("stream must be null on the CPU", [&] { initialized_plan().run(operands, &options); });
}

TEST_F(Errors, MasksAndScores) {
  expect_refusal("window must be at least 1, got 0", [&] { options.window = 0; });
  expect_refusal("window needs causal", [&] { options = {.causal = false, .window = 4}; });
  expect_refusal("shard's rank must be from 0 to 1, got 2", [&] { options.shard = {2, 2, 1}; });
  expect_refusal("shard's interleave must be from 1 to", [&] { options.shard = {0, 2, 0}; });
  expect_refusal("kv_lens[0] must be from 0 to 516", [&] {
    options.shard = {1, 2, 4};
    batch.kv_lens = ints({517, 0, 0});
  });
  expect_refusal("softcap must be positive", [&] { operands.softcap = 0.0F; });
  expect_refusal("sinks must have shape [5], got [4]", [&] { operands.sinks = gaussian({4}); });
  expect_refusal("n of tree_mask must be from 1 to 256, got 257",
                 [&] { operands.tree_mask = blank(DType::kBool, {3, 257}); });
  expect_refusal("tree_mask must have a column for each of a request's 2 new tokens, got 1", [&] {
    operands.tree_mask = blank(DType::kBool, {3, 1});
    batch.query_starts = ints({0, 2, 2, 3});
  });
}

TEST_F(Errors, UnpagedKeys) {
  const Batch paged = std::exchange(batch, {.query_starts = ints({0, 1, 3}), .kv_starts = ints({0, 4, 6})});
  expect_refusal("kv_starts needs a KVCache", [] {});
  operands.cache = KVCache{gaussian({6, 1, kLatent + kRope}), gaussian({6, 1, kLatent}), Format::kFP32};
  expect_refusal("varlen_attention: kv_starts[2] must be from 4 to 6, got 7",
                 [&] { batch.kv_starts = ints({0, 4, 7}); });
  expect_refusal("kv_starts must have shape [3], got [2]", [&] { batch.kv_starts = ints({0, 4}); });
  expect_refusal("v must have shape [6, 1, dim], got [5, 1, 128]",
                 [&] { --std::get<KVCache>(operands.cache).v.shape[0]; });
  expect_refusal("must be left out with kv_starts", [&] { batch.kv_lens = paged.kv_lens; });
  expect_refusal("shard needs kv_lens", [&] { options.shard = {0, 2, 1}; });
  expect_error("kv_starts must be left out of a plan", [&] { return Plan(operands, batch); });
}

TEST_F(Errors, LengthsAndIndices) {
  expect_refusal("kv_lens[1] must be from 0 to 256", [&] { batch.kv_lens = ints({1, 257, 1}); });
  expect_refusal("kv_lens[0] must be from 0", [&] { batch.kv_lens = ints({-1, 1, 1}); });
  expect_refusal("query_starts[0] must be 0, got 1", [&] { batch.query_starts = ints({1, 1, 2, 3}); });
  expect_refusal("query_starts[2] must be from 2 to 3, got 1",
                 [&] { batch.query_starts = ints({0, 2, 1, 3}); });
  expect_refusal("query_starts[3] must be from 2 to 3, got 4",
                 [&] { batch.query_starts = ints({0, 1, 2, 4}); });
  expect_refusal("at most max_query_len = 1 tokens, got 2", [&] {
    batch.query_starts = ints({0, 2, 2, 3});
    options.max_query_len = 1;
  });
  expect_refusal("a multiple of the 3 requests as its tokens, got 4", [&] { use_tokens(4); });
  expect_refusal("page_table[0, 0] must be from 0 to 46, got 47", [&] { --cache().data.shape[0]; });
}

TEST_F(Errors, AWorkspaceAByteShortGivesTheSize) {
  Plan plan(operands, batch);
  const std::size_t size = plan.workspace_size();
  expect_error(
      "workspace must have at least " + std::to_string(size) + " bytes, got " + std::to_string(size - 1),
      [&] { plan.initialize(workspace_of(size - 1), batch); });
  expect_error("aligned to 16 bytes",
               [&] { plan.initialize({static_cast<char*>(workspace_of(size + 4).data) + 4, size}, batch); });
  expect_error("initialize has not been called", [&] { plan.update(batch); });
  expect_error("initialize has not been called", [&] { plan.run(operands); });
  const std::size_t once = workspace_size(operands, batch);
  expect_error("workspace must have at least " + std::to_string(once) + " bytes",
               [&] { attention(operands, batch, {}, workspace_of(once - 1)); });
}

TEST_F(Errors, APlanHoldsCallsToItsCapacities) {
  Plan plan = initialized_plan();
  const auto run = [&] { plan.run(operands); };
  expect_error("page_table must fit the plan's [3, 16], got [4, 16]",
               [&] { plan.update({blank(DType::kInt32, {4, 16}), ints({0, 0, 0, 0})}); });
  --cache().data.shape[0];
  expect_error("cache must have the 48 pages that page_table reaches, got 47", run);
  use_format(Format::kFP8);
  expect_error("the cache's format must be fp32, as in the plan, got fp8", run);
  use_format(Format::kFP32);
  use_tokens(4);
  expect_error("the number of q's tokens must be from 3 to 3, got 4", run);
  use_tokens(2);
  expect_error("the number of q's tokens must be from 3 to 3, got 2", run);
}

TEST_F(Errors, WhyNotGivesTheConstructorsReason) {
  options.backend = Backend::kPortable;
  const std::string reason = Plan::why_not(operands, batch, options).value_or("none");
  EXPECT_EQ(reason, "plan: backend must be auto or cpu on cpu, got portable");
  expect_error(reason, [&] { return Plan(operands, batch, options); });
}

TEST_F(Errors, AGpuThatIsNotThereIsRefused) {
  use_format(Format::kBF16);
  Tensor slots = ints({0});
  Tensor latent = gaussian({1, kLatent});
  Tensor rope = gaussian({1, kRope});
  for (Tensor* tensor : {&cache().data, &slots, &latent, &rope}) tensor->device = Device::cuda(999);
  expect_error("got cuda:999", [&] { append(operands.cache, latent, rope, slots); });
}

TEST_F(Errors, OneBadSlotStopsTheWholeAppend) {
  const std::span<const float> data = elements<float>(cache().data);
  const std::vector before(data.begin(), data.end());
  expect_error("append: slots[1] must be from 0 to 767, got 768", [&] {
    append(operands.cache, gaussian({2, kLatent}), gaussian({2, kRope}), ints({0, kSlots}));
  });
  EXPECT_TRUE(std::ranges::equal(data, before));
  expect_error("read: slots[0] must be from 0 to 767, got -1",
               [&] { read(operands.cache, ints({-1}), gaussian({1, kLatent}), gaussian({1, kRope})); });
}

TEST_F(Errors, Merge) {
  const std::vector outs{gaussian({3, 5, kLatent}), gaussian({3, 4, kLatent})};
  const std::vector lses{gaussian({3, 5}), gaussian({3, 5})};
  expect_error("merge: outs[1] must have shape [3, 5, 128], got [3, 4, 128]",
               [&] { latens::merge(outs, lses, operands.out, operands.lse); });
  expect_error("lses must hold 2 parts",
               [&] { latens::merge(outs, std::span(lses).first(1), operands.out, {}); });
  expect_error("at least one part", [&] { latens::merge({}, {}, operands.out, operands.lse); });
}

}  // namespace
}  // namespace latens::test
