#include "ops/attention/entries.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "cuda/sm90/attention/entries/entries.h"
#include "ops/attention/arguments.h"
#include "ops/cache/cache.h"
#include "ops/dispatch/kernel_log.h"
#include "ops/limits.h"

namespace latens {
namespace {

constexpr const char* kOperation = "entry_attention";

SlotList list_of(const Checks& checks, const EntryOperands& operands, int index) {
  const Cache& given = operands.caches[index];
  if (!std::holds_alternative<EntryCache>(given)) {
    checks.fail(Error::Kind::kType, Name("caches", index), " must be an EntryCache, got ",
                std::holds_alternative<MLACache>(given) ? "an MLACache" : "a KVCache");
  }
  const CacheView cache = view_of(checks, given);
  checks.range("the number of a cache's slots", int64_t{cache.num_pages} * cache.page_size, 0,
               limits::kCount);
  checks.input("q", operands.q, query_types(checks, cache.format()), {"T", "H", kEntryDim});
  const Tensor& slots = operands.slots[index];
  checks.input({"slots", index}, slots, kInt32Only, {operands.q.shape[0], "k"});
  checks.require(slots.shape[1] <= kMaxSelectedKeys, "k of ", Name("slots", index), " must be at most ",
                 kMaxSelectedKeys, ", got ", slots.shape[1]);
  return {cache, Divisor(cache.page_size), rows_of(slots), static_cast<int>(slots.shape[1])};
}

void check_slots(const Checks& checks, const HostIndices& slots, int tokens, const SlotList& list,
                 Name name) {
  std::vector<int64_t> sorted(list.k);
  for (int token = 0; token < tokens; ++token) {
    for (int i = 0; i < list.k; ++i) sorted[i] = slots.at(i, token);
    std::ranges::sort(sorted);
    for (int i = 0; i < list.k; ++i) {
      checks.require(-1 <= sorted[i] && sorted[i] < list.capacity(), name, " must hold entries from -1 to ",
                     list.capacity() - 1, ", got ", sorted[i], " in row ", token);
      checks.require(i == 0 || sorted[i] < 0 || sorted[i] != sorted[i - 1], name,
                     " must hold distinct entries, got ", sorted[i], " twice in row ", token);
    }
  }
}

}  // namespace

EntryCall::EntryCall(const EntryOperands& operands, Stream stream)
    : device_(operands.q.device), stream_(stream) {
  const Checks checks(kOperation, "q", device_);
  const int count = static_cast<int>(operands.caches.size());
  checks.range("the number of caches", count, 1, kEntryLists);
  checks.require(std::ssize(operands.slots) == count, "slots must hold a tensor for each of the ", count,
                 " caches, got ", operands.slots.size());
  for (int index = 0; index < count; ++index) problem_.lists[index] = list_of(checks, operands, index);
  const Tensor& q = operands.q;
  const int64_t tokens = q.shape[0];
  const int64_t heads = q.shape[1];
  checks.range("H of q", heads, 1, limits::kCount);
  checks.range("T of q", tokens, 0, limits::kCount / heads);
  checks.require(std::isfinite(operands.scale), "scale must be finite, got ", operands.scale);
  if (operands.sinks) checks.input("sinks", operands.sinks, kFloat32Only, {heads});
  checks.output("out", operands.out, std::array{q.dtype}, {tokens, heads, kEntryDim});
  checks.output("lse", operands.lse, kFloat32Only, {tokens, heads});
  problem_.q = rows_of(q);
  problem_.out = rows_of(operands.out);
  problem_.lse = rows_of(operands.lse);
  problem_.tokens = static_cast<int>(tokens);
  problem_.heads = static_cast<int>(heads);
  problem_.scale = operands.scale;
  problem_.sinks = static_cast<const float*>(operands.sinks.data);
  problem_.lse_as_flash_mla = operands.lse_as_flash_mla;

  const Target target(checks, stream);
  [[maybe_unused]] const Backend backend = target.resolve(operands.backend);
  for (int index = 0; index < count && target.checks_indices(); ++index) {
    check_slots(checks, target.on_host(operands.slots[index]), problem_.tokens, problem_.lists[index],
                {"slots", index});
  }
  if constexpr (kHasSm90) {
    if (backend == Backend::kSm90 && sm90::takes(problem_)) workspace_size_ = sm90::workspace_size(problem_);
  }
}

void EntryCall::run([[maybe_unused]] Workspace workspace) const {
  const Checks checks(kOperation, "q", device_);
  const Target target(checks, stream_);
  log_kernel(sm90::kEntriesKernel, kOperation, " of ", problem_.tokens, " tokens and ", problem_.heads,
             " heads");
  if constexpr (kHasSm90) sm90::attend(problem_, workspace, stream_);
}

}  // namespace latens
