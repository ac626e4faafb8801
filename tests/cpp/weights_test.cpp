// What only the C++ API of `linear` has: a residual, and the caller's workspace.
#include "fixture.h"

namespace latens::test {
namespace {

class Weights : public Fixture {
 protected:
  static constexpr int kFeatures = 22;
  static constexpr int kDepth = 192;

  Weights() {
    quantize(gaussian({kFeatures, kDepth}), w);
    dequantize(w, values);
  }

  QuantizedTensor w{blank(DType::kUInt8, {kFeatures, kDepth / 2}),
                    blank(DType::kE4M3, {kFeatures, kDepth / 16}), blank(DType::kFloat32, {1})};
  Tensor values = blank(DType::kFloat32, {kFeatures, kDepth});
};

TEST_F(Weights, AddsToAResidualInPlace) {
  for (const int tokens : {1, 7}) {
    const Tensor x = gaussian({tokens, kDepth});
    const Tensor out = gaussian({tokens, kFeatures});
    std::vector<double> expected(elements<float>(out).begin(), elements<float>(out).end());
    const Linear call{.x = x, .w = w, .out = out, .residual = out};
    linear(call, workspace_of(linear_workspace_size(call)));
    for (int i = 0; i < tokens * kFeatures; ++i) {
      for (int k = 0; k < kDepth; ++k) {
        expected[i] += double{elements<float>(x)[i / kFeatures * kDepth + k]} *
                       elements<float>(values)[i % kFeatures * kDepth + k];
      }
      EXPECT_NEAR(elements<float>(out)[i], expected[i], 3e-3);
    }
  }
}

TEST_F(Weights, RefusesAWorkspaceAByteShort) {
  const Linear call{.x = gaussian({2, kDepth}), .w = w, .out = blank(DType::kFloat32, {2, kFeatures})};
  const std::size_t bytes = linear_workspace_size(call);
  try {
    linear(call, workspace_of(bytes - 1));
    FAIL();
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find("at least " + std::to_string(bytes)), std::string::npos);
  }
  EXPECT_TRUE(std::ranges::all_of(elements<float>(call.out), [](float value) { return std::isnan(value); }));
}

}  // namespace
}  // namespace latens::test
