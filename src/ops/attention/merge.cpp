#include "problems/attention/merge.h"

#include <vector>

#include "ops/dispatch/target.h"
#include "ops/limits.h"

namespace latens {

void merge(std::span<const Tensor> outs, std::span<const Tensor> lses, const Tensor& out, const Tensor& lse,
           Stream stream) {
  const Checks checks("merge", "outs[0]", outs.empty() ? Device{} : outs.front().device);
  checks.require(!outs.empty(), "outs must hold at least one part, got none");
  checks.require(lses.size() == outs.size(), "lses must hold ", outs.size(), " parts, as outs does, got ",
                 lses.size());
  const Tensor& first = outs.front();
  checks.input({"outs", 0}, first, kFloatTypes, {"T", "H", "D"});
  const int64_t tokens = first.shape[0];
  const int64_t heads = first.shape[1];
  const int64_t dim = first.shape[2];
  checks.range("H of outs", heads, 1, limits::kCount);
  checks.range("T of outs", tokens, 0, limits::kCount / heads);
  checks.range("D of outs", dim, 1, limits::kDim);

  std::vector<Result> parts;
  parts.reserve(outs.size());
  for (int64_t part = 0; part < std::ssize(outs); ++part) {
    checks.input({"outs", part}, outs[part], std::array{first.dtype}, {tokens, heads, dim});
    checks.input({"lses", part}, lses[part], kFloat32Only, {tokens, heads});
    parts.push_back({rows_of(outs[part]), rows_of(lses[part])});
  }
  checks.output("out", out, kFloatTypes, {tokens, heads, dim});
  if (lse) checks.output("lse", lse, kFloat32Only, {tokens, heads});

  const Target target(checks, stream);
  if (tokens == 0) return;
  target.merge({parts, {rows_of(out), rows_of(lse)}, tokens, static_cast<int>(heads), static_cast<int>(dim)});
}

}  // namespace latens
