// A kernel, its capacities and its workspace: what stands behind both a Plan and a single call.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "ops/attention/sparse.h"
#include "problems/transform/attention.h"

namespace latens {

// Where another library's entry point, for which a drop-in stands, differs from ours.
struct Dialect {
  float empty_lse = -kInfinity;
  // Float32 [T, H], to be raised to each row's largest score. See Schedule::finds_max_logits.
  Tensor max_logits{};
  bool skips_unheld = false;  // a selection's entries that are no key's, which are otherwise an error
  bool checks_only = false;   // for an original that appends first: nothing may be written before the checks
  // The originals plan once for all of a step's layers. See Schedule::signature.
  portable::Reuse reuse = portable::Reuse::kNever;
};

class Schedule {
 public:
  // A plan copies each step's page table. A single call reads the caller's.
  enum class Use : uint8_t { kPlan, kOnce };

  // `stream` is that of the call, where it is known. Nothing runs on it.
  Schedule(Use use, const Operands& operands, const Batch& batch, const PlanOptions& options,
           Stream stream = nullptr);

  [[nodiscard]] std::size_t workspace_size() const { return workspace_size_; }
  [[nodiscard]] Occupancy occupancy() const { return occupancy_; }
  [[nodiscard]] std::vector<std::string> kernels() const;

  // Whether a single call with a selection heeds Dialect::max_logits.
  [[nodiscard]] bool finds_max_logits() const { return sparse_ && sparse_->finds_max_logits(); }

  // A single call may take over the workspace of an earlier one whose signature is the same. It then plans
  // only if the device finds other lengths. Each stream and each capture has signatures of its own, so a
  // graph relies on nothing that ran outside it. There is none for a selection, shards or unpaged keys.
  using Signature = std::array<int64_t, 18>;
  [[nodiscard]] std::optional<Signature> signature(Stream stream) const;

  void initialize(Workspace workspace, const Batch& batch, Stream stream);
  void update(const Batch& batch, Stream stream);
  void run(const Operands& operands, Stream stream) const;

  // For Use::kOnce, with the constructor's arguments, which are not checked again.
  void run_once(const Operands& operands, const Batch& batch, Workspace workspace, Stream stream,
                const Dialect& dialect = {});

 private:
  [[nodiscard]] Checks checks_of(const char* operation) const {
    return Checks(operation, "the cache", device_);
  }
  void prepare_dense(const Checks& checks, const Target& target, const Problem& problem, int rows,
                     bool share_prefixes);
  [[nodiscard]] bool sets_prompts_apart(const Problem& problem, const AttentionKernel& for_decodes) const;
  void prepare_sharing(const Target& target, const Problem& problem);
  [[nodiscard]] bool widens() const;
  std::size_t lay_out_dense_call(void* base);
  std::size_t lay_out(void* base);
  [[nodiscard]] Step step_of(const Checks& checks, const Batch& batch) const;
  // Binds `workspace` first, where one is given.
  void plan(const Checks& checks, const Target& target, const Batch& batch, const Workspace* workspace,
            portable::Reuse reuse = portable::Reuse::kNever);
  void require_same_kind(const Checks& checks, const Problem& problem,
                         const TransformedCache& transformed) const;
  // Adds what belongs to the plan, and runs the kernels.
  void attend(const Checks& checks, const Target& target, const Operands& operands, Problem problem,
              TransformedCache cache, PageTable pages, const Dialect& dialect) const;
  // As the attention kernels get it.
  [[nodiscard]] Problem posed(Problem problem, const TransformedCache& cache) const;
  void attend_densely(const Target& target, const Problem& problem) const;

  Use use_;
  Device device_;
  Problem planned_;
  TransformedCache planned_cache_;
  bool is_mixed_ = false;  // whether requests may differ in their new tokens
  bool wraps_ = false;     // whether kernels before and after attention apply the transform
  Backend backend_ = Backend::kAuto;
  const AttentionKernel* kernel_ = nullptr;         // null for a single call with a selection
  const AttentionKernel* group_kernel_ = nullptr;   // null where no prefix is looked for
  const AttentionKernel* prompt_kernel_ = nullptr;  // null unless `kernel_` takes only the decodes
  int decode_tokens_ = 0;                           // the most that those then have
  Occupancy occupancy_;
  std::optional<Sparse> sparse_;
  std::vector<std::string> sparse_kernels_;  // of the selection that a plan was made with

  Step largest_;
  int max_pages_ = 0;
  int max_query_len_ = 0;
  std::vector<int> request_splits_;
  Capacity capacity_{};
  Capacity group_capacity_{};
  Capacity prompt_capacity_{};
  std::size_t workspace_size_ = 0;

  // In the workspace.
  WorkList work_;
  WorkList prompt_work_;
  PlannerScratch scratch_;
  Sharing sharing_;
  uint16_t* widened_ = nullptr;
  transform::Scratch transformed_;
  int* splits_ = nullptr;
  int* table_ = nullptr;
  uint8_t* depths_ = nullptr;
  int* kv_lens_ = nullptr;
  int* query_starts_ = nullptr;
  Workspace call_scratch_;  // a dense call's partial results, or all that a selection needs

  bool initialized_ = false;
  Step step_;      // the last, with a plan's own copies of its lengths
  Extent extent_;  // of that, as far as the host knows it
};

}  // namespace latens
