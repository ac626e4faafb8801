// Attention over a paged cache. docs/cpp.md walks through a plan's life cycle.
#pragma once

#include <latens/cache.h>
#include <latens/tensor.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace latens {

enum class Backend : std::uint8_t { kAuto, kCpu, kPortable, kSm90, kSm100 };

// What changes once a step. All int32.
struct Batch {
  Tensor page_table{};    // [B, max_pages]
  Tensor kv_lens{};       // [B], counting the new tokens
  Tensor query_starts{};  // [B + 1]; without it each request has T / B tokens
  // [B + 1], in place of the first two, for `attention` without pages. The cache is then a KVCache whose `k`
  // and `v` are [tokens, kv_heads, dim], in BF16, FP16 or FP32.
  Tensor kv_starts{};
};

// What changes once a layer.
struct Operands {
  Tensor q;         // [T, H, D], or its latent part where `q_rope` is given
  Tensor q_rope{};  // [T, H, rope_dim]
  Cache cache;
  std::optional<float> scale{};    // needed to run: no default suits both MLA and per-head attention
  Tensor out{};                    // [T, H, value dim], of q's type (BF16 for E4M3) or float32
  Tensor lse{};                    // float32 [T, H]; may be left out
  std::optional<float> softcap{};  // maps a scaled score s to softcap * tanh(s / softcap)
  Tensor sinks{};                  // float32 [H]: one more logit for each head, whose value is zero
  Tensor tree_mask{};              // bool [T, n]: which of its request's new tokens a token sees
  std::optional<Scale> q_scale{};  // of an E4M3 q, which an FP8 or NVFP4 cache takes
  // A selection is one of these two. Entries count within the request, are distinct, and -1 is skipped.
  Tensor blocks{};  // int32 [T, kv_heads, k]
  int block_size = 128;
  Tensor tokens{};  // int32 [T, k]
};

// The cache holds only the positions t with (t / interleave) % world == rank, packed in order.
struct Shard {
  int rank = 0;
  int world = 1;
  int interleave = 1;
};

struct PlanOptions {
  bool causal = true;
  std::optional<int> max_query_len{};
  std::vector<int> splits{};  // none: automatic; one: for all requests; else one per request
  bool invariant = false;
  Backend backend = Backend::kAuto;
  std::optional<int> window{};  // how many keys a query sees, up to its own; needs `causal`
  Shard shard{};
  bool share_prefixes = true;  // looking for them costs every call a few microseconds
  bool fp8_products = false;   // lets a kernel round to E4M3, as an E4M3 q does; for FP8 and NVFP4 caches
};

// Memory on the cache's device, aligned to 16 bytes. It may hold anything at first.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

// How the main kernel fills the device. On the CPU, a block is a thread.
struct Occupancy {
  int blocks = 0;
  int blocks_per_sm = 0;
  int threads_per_block = 0;
  std::size_t shared_bytes = 0;
};

class LATENS_API Plan {
 public:
  // Why the constructor would refuse, or nothing if it would not.
  static std::optional<std::string> why_not(const Operands& operands, const Batch& batch,
                                            const PlanOptions& options = {});

  // Chooses kernels from types, shapes and strides, which become capacities. Reads no tensor.
  // Any plan runs any selection, and one that is given here gets the workspace for its full speed.
  Plan(const Operands& operands, const Batch& batch, const PlanOptions& options = {});
  Plan(Plan&&) noexcept;
  Plan& operator=(Plan&&) noexcept;
  Plan(const Plan&) = delete;
  Plan& operator=(const Plan&) = delete;
  ~Plan();

  [[nodiscard]] std::size_t workspace_size() const;
  [[nodiscard]] Occupancy occupancy() const;
  [[nodiscard]] std::vector<std::string> kernels() const;

  // Binds a workspace, which must outlive the plan's work, and plans the first step.
  void initialize(Workspace workspace, const Batch& batch, Stream stream = nullptr);
  // Plans a step on the device. Copies what it needs, and accepts a smaller batch.
  void update(const Batch& batch, Stream stream = nullptr);
  void run(const Operands& operands, Stream stream = nullptr) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// What `attention` needs: less than a plan, which also keeps a copy of the page table.
LATENS_API std::size_t workspace_size(const Operands& operands, const Batch& batch,
                                      const PlanOptions& options = {});

// Plans and runs in one call.
LATENS_API void attention(const Operands& operands, const Batch& batch, const PlanOptions& options,
                          Workspace workspace, Stream stream = nullptr);

// Combines partial results, each [T, H, D] with its float32 [T, H], in the order given.
LATENS_API void merge(std::span<const Tensor> outs, std::span<const Tensor> lses, const Tensor& out,
                      const Tensor& lse, Stream stream = nullptr);

}  // namespace latens
