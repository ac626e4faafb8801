// append and read.
#include "formats/transfer.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "ops/cache/cache.h"
#include "ops/dispatch/target.h"
#include "ops/limits.h"

namespace latens {
namespace {

enum class Direction : uint8_t { kAppend, kRead };

Rows rows_for(const Checks& checks, const Transfer& transfer, const Plane& plane, const char* name,
              const Tensor& tensor, Direction direction) {
  if (plane.dim == 0 && !tensor) return {};
  const auto check = [&](Shape shape) {
    if (direction == Direction::kAppend) return checks.input(name, tensor, kFloatTypes, shape);
    checks.output(name, tensor, kFloat32Only, shape);
  };
  if (!transfer.cache.is_latent()) {
    check({transfer.tokens, transfer.cache.heads, plane.dim});
    return rows_of(tensor);
  }
  check({transfer.tokens, plane.dim});
  return {static_cast<std::byte*>(tensor.data), byte_stride(tensor, 0), 0, tensor.dtype};
}

Transfer transfer_of(const Checks& checks, const Cache& cache, const Tensor& a, const Tensor& b,
                     const Tensor& slots, Direction direction) {
  Transfer transfer;
  const CacheView& view = transfer.cache = view_of(checks, cache);
  checks.input("slots", slots, std::array{DType::kInt32, DType::kInt64}, {"T"});
  transfer.slots = {static_cast<const std::byte*>(slots.data), size_of(slots.dtype), slots.dtype};
  transfer.tokens = slots.shape[0];
  checks.range("the number of slots", transfer.tokens, 0, limits::kCount / view.heads);
  transfer.a = rows_for(checks, transfer, view.a, view.is_latent() ? "latent" : "k", a, direction);
  transfer.b = rows_for(checks, transfer, view.b, view.is_latent() ? "rope" : "v", b, direction);
  return transfer;
}

// The checks that must read the device's memory.
void check_values(const Checks& checks, const Target& target, const CacheView& cache, const Tensor& slots,
                  Direction direction) {
  if (!target.checks_indices()) return;
  target.check_scales(cache);
  const HostIndices values = target.on_host(slots);
  std::vector<std::pair<int64_t, int64_t>> written;  // slots, and their tokens
  for (int64_t token = 0; token < slots.shape[0]; ++token) {
    const int64_t slot = values.at(token);
    if (direction == Direction::kAppend && slot < 0) continue;
    checks.range({"slots", token}, slot, 0, int64_t{cache.num_pages} * cache.page_size - 1);
    if (direction == Direction::kAppend) written.emplace_back(slot, token);
  }
  std::ranges::sort(written);
  const auto twice = std::ranges::adjacent_find(written, {}, &std::pair<int64_t, int64_t>::first);
  if (twice == written.end()) return;
  checks.fail(Error::Kind::kValue, "slots must be distinct, got ", twice->first, " as both ",
              Name("slots", twice[0].second), " and ", Name("slots", twice[1].second));
}

}  // namespace

void append(const Cache& cache, const Tensor& a, const Tensor& b, const Tensor& slots, Method method,
            Stream stream) {
  const Checks checks = checks_for("append", cache);
  checks.option("method", method);
  const Transfer transfer = transfer_of(checks, cache, a, b, slots, Direction::kAppend);
  const Target target(checks, stream);
  check_values(checks, target, transfer.cache, slots, Direction::kAppend);
  if (transfer.tokens > 0) target.append(transfer, method);
}

void read(const Cache& cache, const Tensor& slots, const Tensor& a, const Tensor& b, Stream stream) {
  const Checks checks = checks_for("read", cache);
  const Transfer transfer = transfer_of(checks, cache, a, b, slots, Direction::kRead);
  const Target target(checks, stream);
  check_values(checks, target, transfer.cache, slots, Direction::kRead);
  if (transfer.tokens > 0) target.read(transfer);
}

}  // namespace latens
