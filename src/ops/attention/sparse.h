// Attention to a call's `blocks` or `tokens`. It is planned anew at each call, in slices of tokens that fit
// its scratch.
#pragma once

#include <string>
#include <vector>

#include "core/arena.h"
#include "ops/attention/arguments.h"
#include "problems/attention/kv_major.h"

namespace latens {

class Sparse {
 public:
  // `largest` has the capacities, the mask and the way of splitting.
  Sparse(const Target& target, Backend backend, const Problem& problem, const Step& largest);

  [[nodiscard]] bool finds_max_logits() const { return kernel_->finds_max_logits; }
  [[nodiscard]] Occupancy occupancy() const { return configuration_.occupancy; }
  [[nodiscard]] std::vector<std::string> kernels(const Problem& problem, const Selection& selection) const;

  // The scratch in which this selection runs at full speed.
  [[nodiscard]] std::size_t bytes_for(const Problem& problem, const Selection& selection) const;
  // One in which any selection runs. It passes `budget` only if a single token's does.
  [[nodiscard]] std::size_t bytes_for_any(const Problem& problem, std::size_t budget) const;

  void run(const Target& target, const Problem& problem, const Selection& selection, Workspace scratch) const;

 private:
  // A slice's arrays. It is run either token by token, or KV-major.
  struct Layout {
    bool is_kv_major = false;
    int tokens = 0;
    std::size_t bytes = 0;
    uint16_t* widened = nullptr;
    KvMajor kv_major{};
    TokenBatch batch{};
    Step step{};
    PlannerScratch scratch{};
    WorkList work{};
  };

  [[nodiscard]] Layout choose(const Problem& problem, const Selection& selection, Workspace scratch) const;
  [[nodiscard]] Layout fit(const Problem& problem, const Selection& selection, bool is_kv_major,
                           Workspace scratch) const;
  [[nodiscard]] bool gains_by_kv_major(const Layout& layout, const Selection& selection) const;
  void lay_out_kv_major(Arena& arena, const Problem& problem, const Selection& selection,
                        Layout& layout) const;
  [[nodiscard]] bool widens(const Problem& problem, bool is_kv_major) const;
  void lay_out_batch(Arena& arena, const Problem& problem, const Selection& selection, Layout& layout) const;
  void run_by_token(const Target& target, const Problem& whole, Problem slice, const Selection& selection,
                    const Layout& layout) const;

  Step largest_;
  bool on_cpu_;
  const AttentionKernel* kernel_;
  const KvMajorKernel* kv_major_kernel_ = nullptr;
  Configuration configuration_;
};

}  // namespace latens
