// append, read and gather.
#include "ops/cache/transfer.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "formats/transfer.h"
#include "ops/cache/cache.h"
#include "ops/cache/transform.h"
#include "ops/dispatch/target.h"
#include "ops/limits.h"

namespace latens {
namespace {

enum class Direction : uint8_t { kAppend, kRead, kGather };

Rows rows_for(const Checks& checks, const Transfer& transfer, int dim, const char* name, const Tensor& tensor,
              Direction direction) {
  if (dim == 0 && !tensor) return {};
  const auto check = [&](Shape shape) {
    if (direction == Direction::kAppend) return checks.input(name, tensor, kFloatTypes, shape);
    checks.output(name, tensor, direction == Direction::kRead ? DTypes(kFloat32Only) : DTypes(kFloatTypes),
                  shape);
  };
  if (!transfer.cache.is_latent()) {
    check({transfer.tokens, transfer.cache.heads, dim});
    return rows_of(tensor);
  }
  check({transfer.tokens, dim});
  return {static_cast<std::byte*>(tensor.data), byte_stride(tensor, 0), 0, tensor.dtype};
}

void add_rows(const Checks& checks, Transfer& transfer, const Tensor& a, const Tensor& b,
              Direction direction) {
  const CacheView& view = transfer.cache;
  checks.range("the number of slots", transfer.tokens, 0, limits::kCount / view.heads);
  if (view.values == ValueChannels::kWholeKey) {
    transfer.a = transfer.b = rows_for(checks, transfer, view.key_dim(), "entries", a, direction);
    rows_for(checks, transfer, 0, "b", b, direction);
    if (transfer.tokens > 0) transfer.b.data += int64_t{view.a.dim} * size_of(a.dtype);
    return;
  }
  transfer.a = rows_for(checks, transfer, view.a.dim, view.is_latent() ? "latent" : "k", a, direction);
  transfer.b = rows_for(checks, transfer, view.b.dim, view.is_latent() ? "rope" : "v", b, direction);
}

Transfer transfer_of(const Checks& checks, const Cache& cache, const Tensor& a, const Tensor& b,
                     const Tensor& slots, Direction direction) {
  Transfer transfer;
  transfer.cache = view_of(checks, cache);
  checks.input("slots", slots, std::array{DType::kInt32, DType::kInt64}, {"T"});
  transfer.slots = {static_cast<const std::byte*>(slots.data), size_of(slots.dtype), slots.dtype};
  transfer.tokens = slots.shape[0];
  add_rows(checks, transfer, a, b, direction);
  return transfer;
}

PagedSlots paged_slots_of(const Checks& checks, const KeyRanges& ranges) {
  const auto& [table, first_positions, kv_starts] = ranges;
  checks.input("page_table", table, kInt32Only, {"B", "max_pages"});
  const int64_t requests = table.shape[0];
  checks.range("B of page_table", requests, 1, limits::kCount);
  checks.range("max_pages of page_table", table.shape[1], 0, limits::kCount);
  checks.input("first_positions", first_positions, kInt32Only, {requests});
  checks.input("kv_starts", kv_starts, kInt32Only, {requests + 1});
  return {.page_table = static_cast<const int*>(table.data),
          .table_stride = byte_stride(table, 0) / size_of(DType::kInt32),
          .first_positions = static_cast<const int*>(first_positions.data),
          .kv_starts = static_cast<const int*>(kv_starts.data),
          .requests = static_cast<int>(requests),
          .max_pages = static_cast<int>(table.shape[1])};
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

void check_values(const Checks& checks, const Target& target, const Transfer& transfer,
                  const KeyRanges& ranges) {
  if (!target.checks_indices()) return;
  const CacheView& cache = transfer.cache;
  target.check_scales(cache);
  const HostIndices table = target.on_host(ranges.page_table);
  const HostIndices firsts = target.on_host(ranges.first_positions);
  const HostIndices starts = target.on_host(ranges.kv_starts);
  const int requests = transfer.paged.requests;
  const int64_t capacity = int64_t{transfer.paged.max_pages} * cache.page_size;
  checks.require(starts.at(0) == 0 && starts.at(requests) == transfer.tokens, "kv_starts must run from 0 to ",
                 transfer.tokens, ", got ", starts.at(0), " to ", starts.at(requests));
  for (int request = 0; request < requests; ++request) {
    checks.range({"kv_starts", request + 1}, starts.at(request + 1), starts.at(request), transfer.tokens);
    const int64_t first = firsts.at(request);
    const int64_t end = first + starts.at(request + 1) - starts.at(request);
    if (first == end) continue;
    checks.require(first >= 0 && end <= capacity, Name("first_positions", request),
                   " must begin a range within the ", capacity, " keys that page_table can hold, got ", first,
                   " to ", end);
    for (int64_t column = first / cache.page_size; column * cache.page_size < end; ++column) {
      const int64_t page = table.at(column, request);
      checks.require(page >= 0 && page < cache.num_pages, "page_table[", request, ", ", column,
                     "] must be from 0 to ", cache.num_pages - 1, ", got ", page);
    }
  }
}

TransformedCache checked_transform(const Checks& checks, const Target& target, const Cache& cache,
                                   const Transfer& transfer) {
  const TransformedCache transformed = transformed_view_of(checks, cache, transfer.cache);
  target.check_transform(transformed.transform, transfer.cache.heads);
  return transformed;
}

void run_read(const Checks& checks, const Target& target, const Cache& cache, const Transfer& transfer) {
  const TransformedCache transformed = checked_transform(checks, target, cache, transfer);
  if (transfer.tokens == 0) return;
  transformed.transform ? target.run(transform::Read{{transfer, transformed}}) : target.read(transfer);
}

}  // namespace

transform::Append checked_append(const Checks& checks, const Target& target, const Cache& cache,
                                 const Tensor& a, const Tensor& b, const Tensor& slots, Method method) {
  checks.option("method", method);
  const Transfer transfer = transfer_of(checks, cache, a, b, slots, Direction::kAppend);
  check_values(checks, target, transfer.cache, slots, Direction::kAppend);
  return {{transfer, checked_transform(checks, target, cache, transfer)}, method};
}

void append(const Cache& cache, const Tensor& a, const Tensor& b, const Tensor& slots, Method method,
            Stream stream) {
  const Checks checks = checks_for("append", cache);
  const Target target(checks, stream);
  const transform::Append appending = checked_append(checks, target, cache, a, b, slots, method);
  if (appending.transfer.tokens == 0) return;
  appending.cache.transform ? target.run(appending) : target.append(appending.transfer, method);
}

void read(const Cache& cache, const Tensor& slots, const Tensor& a, const Tensor& b, Stream stream) {
  const Checks checks = checks_for("read", cache);
  const Transfer transfer = transfer_of(checks, cache, a, b, slots, Direction::kRead);
  const Target target(checks, stream);
  check_values(checks, target, transfer.cache, slots, Direction::kRead);
  run_read(checks, target, cache, transfer);
}

void gather(const Cache& cache, const KeyRanges& ranges, const Tensor& a, const Tensor& b, Stream stream) {
  const Checks checks = checks_for("gather", cache);
  Transfer transfer;
  transfer.cache = view_of(checks, cache);
  transfer.paged = paged_slots_of(checks, ranges);
  transfer.tokens = a.shape[0];
  add_rows(checks, transfer, a, b, Direction::kGather);
  const Target target(checks, stream);
  check_values(checks, target, transfer, ranges);
  run_read(checks, target, cache, transfer);
}

}  // namespace latens
