#include <latens/attention.h>

#include "ops/attention/schedule.h"

namespace latens {

struct Plan::State : Schedule {
  using Schedule::Schedule;
};

std::optional<std::string> Plan::why_not(const Operands& operands, const Batch& batch,
                                         const PlanOptions& options) {
  try {
    const Schedule schedule(Schedule::Use::kPlan, operands, batch, options);
  } catch (const Error& error) {
    return error.what();
  }
  return std::nullopt;
}

Plan::Plan(const Operands& operands, const Batch& batch, const PlanOptions& options)
    : state_(std::make_unique<State>(Schedule::Use::kPlan, operands, batch, options)) {}
Plan::Plan(Plan&&) noexcept = default;
Plan& Plan::operator=(Plan&&) noexcept = default;
Plan::~Plan() = default;

std::size_t Plan::workspace_size() const { return state_->workspace_size(); }
Occupancy Plan::occupancy() const { return state_->occupancy(); }
std::vector<std::string> Plan::kernels() const { return state_->kernels(); }

void Plan::initialize(Workspace workspace, const Batch& batch, Stream stream) {
  state_->initialize(workspace, batch, stream);
}

void Plan::update(const Batch& batch, Stream stream) { state_->update(batch, stream); }

void Plan::run(const Operands& operands, Stream stream) const { state_->run(operands, stream); }

std::size_t workspace_size(const Operands& operands, const Batch& batch, const PlanOptions& options) {
  return Schedule(Schedule::Use::kOnce, operands, batch, options).workspace_size();
}

void attention(const Operands& operands, const Batch& batch, const PlanOptions& options, Workspace workspace,
               Stream stream) {
  Schedule(Schedule::Use::kOnce, operands, batch, options, stream)
      .run_once(operands, batch, workspace, stream);
}

}  // namespace latens
