// Attention to listed slots of entry caches: its checks, and the one kernel that does all of it.
#pragma once

#include <latens/attention.h>

#include <optional>
#include <span>

#include "problems/attention/entries.h"

namespace latens {

struct EntryOperands {
  Tensor q;  // [T, H, 512]
  std::span<const Cache> caches;
  std::span<const Tensor> slots;  // int32 [T, k] for each
  float scale = 0;
  Tensor sinks;
  Tensor out;
  Tensor lse;
  bool lse_as_flash_mla = false;
  Backend backend = Backend::kAuto;
};

class EntryCall {
 public:
  // Checks every argument. Nothing runs on `stream`.
  EntryCall(const EntryOperands& operands, Stream stream);

  // Empty where no kernel takes the whole call. The caller then attends to each cache in turn, and merges.
  [[nodiscard]] std::optional<std::size_t> workspace_size() const { return workspace_size_; }
  void run(Workspace workspace) const;

 private:
  Device device_;
  Stream stream_;
  EntryAttention problem_;
  std::optional<std::size_t> workspace_size_;
};

}  // namespace latens
