// Which kernel each kind of shape gets. The choice is host code, so these need the kernels built, and no GPU.
#include <gtest/gtest.h>

#include <set>
#include <string>
#include <vector>

#include "formats/entry_record.h"
#include "formats/mla_record.h"
#include "ops/dispatch/backends.h"
#include "ops/gemm/kernels.h"

namespace latens::test {
namespace {

using enum Format;

constexpr Format kGpuFormats[] = {kBF16, kFP16, kFP8, kFP8Block, kNVFP4};
constexpr Format kIndexFormats[] = {kBF16, kFP16, kFP8, kFP8Block, kNVFP4, kMXFP4};
constexpr int kSms = 132;

// A choice looks at addresses, and never at what they hold.
std::byte* aligned_address() {
  alignas(128) static std::byte bytes[1024 + 256];
  return bytes;
}

Problem with_queries(const CacheView& cache, DType dtype) {
  Problem problem;
  problem.cache = cache;
  problem.q.dtype = dtype;
  problem.fp8_products = dtype == DType::kE4M3;
  return problem;
}

DType query_type(Format format) { return format == kFP16 ? DType::kFloat16 : DType::kBFloat16; }

CacheView pages(ValueChannels values, int heads) { return {values, 8, 64, heads, {}, {}}; }

Problem mla(Format format, int latent_dim = 512, int rope_dim = 64) {
  CacheView cache = pages(ValueChannels::kLatent, 1);
  const int64_t record = mla_record(format, latent_dim, rope_dim).size;
  set_mla_planes(cache, format, latent_dim, rope_dim,
                 {aligned_address(), cache.page_size * record, record, 0}, {});
  return with_queries(cache, query_type(format));
}

Problem entries(const EntryRecord& record) {
  CacheView cache = pages(ValueChannels::kWholeKey, 1);
  set_entry_planes(cache, record, ScalesAfter::kPage,
                   {aligned_address(), int64_t{cache.page_size} * record.bytes, record.bytes, 0});
  return with_queries(cache, DType::kBFloat16);
}

Problem per_head(Format format, int key_dim, int value_dim) {
  CacheView cache = pages(ValueChannels::kSeparate, 2);
  const auto packed = [&](int64_t bytes) {
    return Paged{aligned_address(), bytes * cache.heads * cache.page_size, bytes * cache.heads, bytes};
  };
  const auto plane = [&](int dim) {
    return Plane{format,           dim, format == kNVFP4 ? 16 : 0, ScaleOrder::kPlain, packed(dim),
                 packed(dim / 16), {}};
  };
  cache.a = plane(key_dim);
  cache.b = plane(value_dim);
  return with_queries(cache, query_type(format));
}

Problem per_head(Format format, int dim) { return per_head(format, dim, dim); }

Problem interleaved(int dim) {
  Problem problem = per_head(kNVFP4, dim);
  problem.cache.b.order = ScaleOrder::kTokenQuads;
  return problem;
}

// With FP8 products, and in the vLLM plugin's records.
Problem joined(int dim) {
  CacheView cache = per_head(kNVFP4, dim).cache;
  const int64_t record = round_up(dim + dim / 8, 16);
  const auto part = [&](int byte) {
    return Paged{aligned_address() + byte, record * cache.heads * cache.page_size, record,
                 record * cache.page_size};
  };
  cache.a.codes = part(0);
  cache.b.codes = part(dim / 2);
  cache.a.scales = part(dim);
  cache.b.scales = part(dim + dim / 16);
  return with_queries(cache, DType::kE4M3);
}

std::string kernel_for(Backend backend, const Problem& problem, int rows) {
  const AttentionKernel* kernel = choose_kernel(attention_kernels_of(backend), rows, problem);
  return kernel != nullptr ? kernel->name : "none";
}

// The kernels that a request gets as its rows grow, each with the least count that reaches it.
std::string ladder(Backend backend, const Problem& problem) {
  std::string steps;
  std::string last;
  for (int rows = 1; rows <= 1024; ++rows) {
    const std::string name = kernel_for(backend, problem, rows);
    if (name != last) steps.append(rows > 1 ? ", " + std::to_string(rows) + ": " : "").append(name);
    last = name;
  }
  return steps;
}

// The caches that sm100 leaves to portable.
std::vector<Problem> hopper_kinds() {
  std::vector kinds{per_head(kFP8, 512), per_head(kNVFP4, 512), interleaved(128)};
  for (const Format format : {kBF16, kFP8, kNVFP4})
    kinds.insert(kinds.end(), {mla(format, 512, 0), mla(format, 256), per_head(format, 192)});
  for (const EntryRecord& record : kEntryRecords) kinds.push_back(entries(record));
  return kinds;
}

std::vector<Problem> every_kind_of_problem(Backend backend) {
  std::vector<Problem> kinds = backend == Backend::kSm100 ? std::vector<Problem>{} : hopper_kinds();
  for (const Format format : kGpuFormats) {
    kinds.push_back(mla(format));
    if (format == kFP8Block) continue;  // per head, it holds no values
    kinds.push_back(per_head(format, 192, 128));
    for (const int dim : {64, 128, 256}) kinds.push_back(per_head(format, dim));
  }
  std::vector problems = kinds;
  problems.insert(problems.end(), {joined(64), joined(128), joined(256)});
  for (const Problem& problem : kinds) {
    if (traits_of(problem.cache.format()).has_global_scale)
      problems.push_back(with_queries(problem.cache, DType::kE4M3));
  }
  return problems;
}

void expect_every_row_reachable(Backend backend) {
  std::set<std::string> unreached;
  for (const AttentionKernel& kernel : attention_kernels_of(backend))
    EXPECT_TRUE(unreached.insert(kernel.name).second) << "two rows are named " << kernel.name;
  for (const Problem& problem : every_kind_of_problem(backend)) {
    EXPECT_STREQ(refusal_of(backend, problem), nullptr);
    for (int rows = 1; rows <= 256; ++rows) unreached.erase(kernel_for(backend, problem, rows));
  }
  EXPECT_EQ(unreached, std::set<std::string>{});
}

void expect_odd_caches_left_to_portable(Backend backend) {
  Problem misaligned = per_head(kBF16, 128);
  misaligned.cache.b.codes.data += 8;
  std::vector problems = backend == Backend::kSm100 ? hopper_kinds() : std::vector<Problem>{};
  problems.insert(problems.end(), {misaligned, interleaved(64), per_head(kBF16, 96), per_head(kBF16, 128, 64),
                                   mla(kBF16, 128), mla(kFP16, 256)});
  for (const Problem& problem : problems) {
    EXPECT_STRNE(refusal_of(backend, problem), nullptr);
    EXPECT_EQ(kernel_for(backend, problem, 8), "none");
    EXPECT_NE(kernel_for(Backend::kPortable, problem, 8), "none");
  }
}

MatrixView matrix(Encoding encoding, int rows, int columns) {
  MatrixView view{.codes = aligned_address(), .rows = rows, .columns = columns, .encoding = encoding};
  view.stride = view.row_bytes();
  if (is_4_bit(encoding)) {
    view.block_scales = reinterpret_cast<uint8_t*>(aligned_address());
    view.scale_stride = columns / block_of(encoding);
  }
  return view;
}

std::string gemm_for(Backend backend, Encoding x, int tokens, Encoding w, int features, int columns = 4096) {
  Gemm gemm;
  gemm.x = matrix(x, tokens, columns);
  gemm.w = matrix(w, features, columns);
  gemm.out = matrix(Encoding::kBF16, tokens, features);
  return choose_kernel(gemm_kernels_of(backend), tokens, gemm, kSms)->name;
}

// One request's scores, by four heads.
Scoring block_scores(Format format, int tokens, int dim = 128, int block = 128) {
  Scoring scoring;
  static_cast<Problem&>(scoring) = per_head(format, dim, 0);
  scoring.requests = 1;
  scoring.tokens = tokens;
  scoring.group = 4;
  scoring.block = Divisor(block);
  return scoring;
}

Scoring token_scores(Format format, int tokens) {
  Scoring scoring = block_scores(format, tokens, 128, 1);
  scoring.sums_heads = true;
  return scoring;
}

bool takes(Backend backend, const Scoring& scoring) {
  return refusal_of(backend, scoring) == nullptr &&
         choose_kernel(scoring_kernels_of(backend), scoring.group, scoring) != nullptr;
}

template <Backend kBackend_, bool kIsBuilt>
class Dispatch : public testing::Test {
 protected:
  static constexpr Backend kBackend = kBackend_;

  void SetUp() override {
    if (!kIsBuilt) GTEST_SKIP() << "this build has no " << kBackend << " kernels";
  }
};

using PortableDispatch = Dispatch<Backend::kPortable, kHasCuda>;
using Sm90Dispatch = Dispatch<Backend::kSm90, kHasSm90>;
using Sm100Dispatch = Dispatch<Backend::kSm100, kHasSm100>;

TEST_F(PortableDispatch, ReachesEveryRow) { expect_every_row_reachable(kBackend); }
TEST_F(Sm90Dispatch, ReachesEveryRow) { expect_every_row_reachable(kBackend); }
TEST_F(Sm100Dispatch, ReachesEveryRow) { expect_every_row_reachable(kBackend); }

TEST_F(Sm90Dispatch, LeavesOddCachesToPortable) { expect_odd_caches_left_to_portable(kBackend); }
TEST_F(Sm100Dispatch, LeavesOddCachesToPortable) { expect_odd_caches_left_to_portable(kBackend); }

TEST(Geometry, SaysWhichChannelsAreValues) {
  EXPECT_EQ(per_head(kBF16, 192, 128).cache.geometry(), (Geometry{ValueChannels::kSeparate, 192, 0, 128}));
  Problem problem = mla(kBF16);
  EXPECT_EQ(problem.cache.geometry(), (Geometry{ValueChannels::kLatent, 576, 64, 512}));
  problem.cache.values = ValueChannels::kWholeKey;
  EXPECT_EQ(problem.cache.geometry(), (Geometry{ValueChannels::kWholeKey, 576, 64, 576}));
  // Its planes are those of MLA, for which no tuned kernel may take it.
  for (const auto& [backend, is_built] : {std::pair{Backend::kSm90, kHasSm90}, {Backend::kSm100, kHasSm100}})
    EXPECT_TRUE(!is_built || kernel_for(backend, problem, 16) == "none");
}

TEST_F(PortableDispatch, TakesEveryRecordOfEntries) {
  for (const EntryRecord& record : kEntryRecords)
    EXPECT_EQ(kernel_for(kBackend, entries(record), 64), "portable_bf16_dim576_rows32");
}

TEST(Formats, RunsNoFormatAsAnother) {
  const auto name_of = []<Format kFormat>() { return traits_of(kFormat).name; };
  using Two = Formats<kFP8, kNVFP4>;
  EXPECT_STREQ(Two::dispatch(kNVFP4, name_of), "nvfp4");
  EXPECT_THROW(Two::dispatch(kFP8Block, name_of), Error);
  EXPECT_FALSE(Two::has_all(is_quantized));
}

TEST_F(PortableDispatch, Attention) {
  EXPECT_EQ(ladder(kBackend, per_head(kNVFP4, 128)),
            "portable_bf16_dim128_rows16, 17: portable_bf16_dim128_rows64");
  EXPECT_EQ(ladder(kBackend, per_head(kFP16, 72)),
            "portable_fp16_dim128_rows16, 17: portable_fp16_dim128_rows64");
  EXPECT_EQ(ladder(kBackend, mla(kBF16)), "portable_bf16_dim576_rows16, 17: portable_bf16_dim576_rows32");
  EXPECT_EQ(ladder(kBackend, per_head(kFP8, 72)), "none");
  EXPECT_EQ(ladder(kBackend, per_head(kFP32, 128)), "none");
}

TEST_F(Sm90Dispatch, Mla) {
  const auto expect = [](Format format, const std::string& decode) {
    const std::string name(traits_of(format).name);
    EXPECT_EQ(ladder(kBackend, mla(format)), decode + ", 33: sm90_mla_" + name + "_rows64");
  };
  expect(kBF16, "sm90_decode_mla_bf16_rows16, 17: sm90_decode_mla_bf16_rows32");
  expect(kFP16, "sm90_decode_mla_fp16_rows16, 17: sm90_decode_mla_fp16_rows32");
  expect(kFP8, "sm90_decode_mla_fp8_rows16, 17: sm90_decode_mla_fp8_rows32");
  expect(kFP8Block, "sm90_decode_mla_fp8_block_rows16");
  expect(kNVFP4,
         "sm90_decode_mla_nvfp4_rows8, 9: sm90_decode_mla_nvfp4_rows16, 17: sm90_decode_mla_nvfp4_rows32");
}

TEST_F(Sm90Dispatch, MlaWithFp8Products) {
  for (const Format format : {kFP8, kNVFP4}) {
    const auto name = [&](int rows) {
      return "sm90_decode_q8_mla_" + std::string(traits_of(format).name) + "_rows" + std::to_string(rows);
    };
    EXPECT_EQ(ladder(kBackend, with_queries(mla(format).cache, DType::kE4M3)),
              name(16) + ", 17: " + name(32) + ", 33: " + name(64));
  }
}

TEST_F(Sm90Dispatch, PerHead) {
  for (const Format format : {kBF16, kFP16, kFP8, kNVFP4}) {
    const auto name = [&](const std::string& family, int dim, int rows) {
      return "sm90_" + family + "_d" + std::to_string(dim) + "_" + std::string(traits_of(format).name) +
             "_rows" + std::to_string(rows);
    };
    const auto from = [](int rows) { return ", " + std::to_string(rows) + ": "; };
    for (const int dim : {64, 128, 256}) {
      const bool is_16_bit = format == kBF16 || format == kFP16;
      const int few = is_16_bit ? 16 : 8;
      const int more = is_16_bit && dim < 256 ? 64 : 32;
      const std::string decode =
          name("decode", dim, few) + from(few + 1) + name("decode", dim, more) + from(more + 1);
      const Problem problem = per_head(format, dim);
      EXPECT_EQ(ladder(kBackend, problem), decode + name("prefill", dim, 128));
      if (is_16_bit) continue;
      std::string in_fp8 = name("decode_q8", dim, 8) + from(9) + name("decode_q8", dim, 32) + from(33);
      if (dim < (format == kFP8 ? 256 : 128)) in_fp8 += name("decode_q8", dim, 64) + from(65);
      EXPECT_EQ(ladder(kBackend, with_queries(problem.cache, DType::kE4M3)),
                in_fp8 + name("prefill_q8", dim, 128));
    }
    EXPECT_EQ(ladder(kBackend, per_head(format, 192, 128)),
              "sm90_prefill_d192v128_" + std::string(traits_of(format).name) + "_rows128");
  }
}

TEST_F(Sm90Dispatch, Entries) {
  EXPECT_EQ(ladder(kBackend, entries(entry_record(kMXFP8, 64))), "sm90_mla_entry448_mxfp8_rows64");
  EXPECT_EQ(ladder(kBackend, entries(entry_record(kMXFP8, 0))), "sm90_mla_entry512_mxfp8_rows64");
  const Problem four_bits = entries(entry_record(kNVFP4, 0));
  EXPECT_EQ(ladder(kBackend, four_bits),
            "sm90_decode_mla_entry512_nvfp4_rows16, 17: sm90_decode_mla_entry512_nvfp4_rows32, "
            "33: sm90_mla_entry512_nvfp4_rows64");
  EXPECT_EQ(ladder(kBackend, with_queries(four_bits.cache, DType::kE4M3)),
            "sm90_decode_q8_mla_entry512_nvfp4_rows16, 17: sm90_decode_q8_mla_entry512_nvfp4_rows64");
}

TEST_F(Sm90Dispatch, JoinedRecords) {
  EXPECT_EQ(ladder(kBackend, joined(128)),
            "sm90_decode_q8_joined_d128_nvfp4_rows8, 9: sm90_decode_q8_joined_d128_nvfp4_rows32, "
            "33: sm90_prefill_q8_d128_nvfp4_rows128");
  Problem moved = joined(128);
  moved.cache.b.scales.data += 16;
  EXPECT_EQ(kernel_for(kBackend, moved, 8), "sm90_decode_q8_d128_nvfp4_rows8");
}

TEST_F(Sm90Dispatch, OtherShapes) {
  EXPECT_EQ(ladder(kBackend, mla(kNVFP4, 512, 0)),
            "sm90_decode_mla_l512r0_nvfp4_rows16, 17: sm90_decode_mla_l512r0_nvfp4_rows32, "
            "33: sm90_mla_l512r0_nvfp4_rows64");
  EXPECT_EQ(ladder(kBackend, mla(kNVFP4, 256)), "sm90_decode_mla_l256r64_nvfp4_rows32");
  EXPECT_EQ(ladder(kBackend, per_head(kNVFP4, 192)),
            "sm90_decode_d192_nvfp4_rows16, 17: sm90_prefill_d192_nvfp4_rows128");
  EXPECT_EQ(ladder(kBackend, per_head(kNVFP4, 512)),
            "sm90_decode_d512_nvfp4_rows8, 9: sm90_decode_d512_nvfp4_rows32");
  EXPECT_EQ(ladder(kBackend, interleaved(128)), "sm90_decode_d128_nvfp4_interleaved_rows32");
}

TEST_F(Sm100Dispatch, Attention) {
  EXPECT_EQ(ladder(kBackend, mla(kBF16)), "sm100_mla_bf16_rows16, 17: sm100_mla_bf16_rows64");
  EXPECT_EQ(ladder(kBackend, mla(kNVFP4)), "sm100_mla_nvfp4_rows16, 17: sm100_mla_nvfp4_rows64");
  EXPECT_EQ(ladder(kBackend, per_head(kFP8, 128)), "sm100_d128_fp8_rows128");
  EXPECT_EQ(ladder(kBackend, per_head(kBF16, 192, 128)), "sm100_d192v128_bf16_rows128");
}

TEST_F(PortableDispatch, Gemm) {
  EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 1, Encoding::kNVFP4, 4096), "portable_skinny");
  EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 8, Encoding::kNVFP4, 16384), "portable_skinny");
  EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 9, Encoding::kNVFP4, 4096), "portable_gemm");
  EXPECT_EQ(gemm_for(kBackend, Encoding::kFP8, 1, Encoding::kFP8, 4096), "portable_gemm");
  EXPECT_EQ(gemm_for(kBackend, Encoding::kFP16, 1, Encoding::kMXFP4, 4096), "portable_gemm");
}

TEST_F(Sm90Dispatch, Gemm) {
  for (const Encoding w : {Encoding::kNVFP4, Encoding::kMXFP4, Encoding::kFP8, Encoding::kBF16}) {
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 1, w, 4096), "sm90_gemv");
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 1, w, 4096, 4096 + 32), "portable_skinny");
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 2, w, 16384), "portable_skinny");
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 8, w, 1024), "portable_skinny");
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 3, w, 16384),
              is_quantized(w) ? "sm90_gemm" : "portable_skinny");
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 9, w, 1024), "sm90_gemm");
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 4096, w, 4096), "sm90_gemm");
  }
  EXPECT_EQ(gemm_for(kBackend, Encoding::kFP8, 4096, Encoding::kFP8, 4096), "sm90_gemm_fp8");
  EXPECT_EQ(gemm_for(kBackend, Encoding::kFP8, 128, Encoding::kFP8, 16384), "sm90_gemm");
  EXPECT_EQ(gemm_for(kBackend, Encoding::kFP8, 256, Encoding::kFP8, 4096), "sm90_gemm");
}

TEST_F(Sm100Dispatch, Gemm) {
  for (const Encoding w : {Encoding::kNVFP4, Encoding::kMXFP4, Encoding::kFP8}) {
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 8, w, 16384), "portable_skinny");
    EXPECT_EQ(gemm_for(kBackend, Encoding::kBF16, 4096, w, 4096), "sm100_gemm");
    EXPECT_EQ(gemm_for(kBackend, w, 64, w, 4096), "sm100_gemm");
    EXPECT_EQ(gemm_for(kBackend, w, 65, w, 4096), "sm100_gemm_native");
  }
}

TEST_F(PortableDispatch, Indexer) {
  for (const Format format : kIndexFormats) {
    EXPECT_TRUE(takes(kBackend, block_scores(format, 1, 64, 48)));
    EXPECT_TRUE(takes(kBackend, token_scores(format, 1)));
  }
  EXPECT_FALSE(takes(kBackend, block_scores(kBF16, 1, 128, 8)));
}

TEST_F(Sm90Dispatch, Indexer) {
  for (const Format format : kIndexFormats) {
    const int few = format == kBF16 || format == kFP16 ? 16 : 48;
    EXPECT_FALSE(takes(kBackend, block_scores(format, few)));
    EXPECT_TRUE(takes(kBackend, block_scores(format, few + 1)));
    EXPECT_TRUE(takes(kBackend, token_scores(format, few + 1)));
  }
  EXPECT_FALSE(takes(kBackend, block_scores(kBF16, 4096, 64)));
  EXPECT_FALSE(takes(kBackend, block_scores(kBF16, 4096, 128, 48)));
}

TEST_F(Sm100Dispatch, Indexer) {
  for (const Format format : kIndexFormats) {
    EXPECT_FALSE(takes(kBackend, block_scores(format, 1)));
    EXPECT_EQ(takes(kBackend, block_scores(format, 4096)), format != kFP8Block && format != kMXFP4);
    EXPECT_FALSE(takes(kBackend, token_scores(format, 4096)));
  }
}

}  // namespace
}  // namespace latens::test
