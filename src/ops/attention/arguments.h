// The checks on attention's arguments.
#pragma once

#include "core/checks.h"
#include "ops/dispatch/target.h"
#include "problems/attention/selected.h"

namespace latens {

// The types that a query may have on a cache of this format.
DTypes query_types(const Checks& checks, Format format);

void check_workspace(const Checks& checks, Workspace workspace, std::size_t bytes);

// Checks whatever is given. What belongs to the plan, such as the page table and the mask, is left unset.
Problem problem_of(const Checks& checks, const Operands& operands, bool unpaged = false);

// The call's `blocks` or `tokens`, without the step.
std::optional<Selection> selection_of(const Checks& checks, const Operands& operands, const Problem& problem,
                                      const Mask& mask);

// Returns the number of requests.
int check_shapes(const Checks& checks, const Batch& batch);

Mask mask_of(const Checks& checks, const PlanOptions& options);

void check_options(const Checks& checks, const PlanOptions& options, int requests);

// How much of a call's q and cache a step touches.
struct Extent {
  int tokens = 0;
  int pages = 0;
  int longest = 0;  // the most tokens of one request
};

// Checks a step's lengths and the page-table entries that they reach, against `step`'s capacities.
Extent check_indices(const Checks& checks, const Target& target, const Batch& batch, const Step& step,
                     const CacheView& cache, int max_query_len);

// Checks that entries lie within their requests, and are distinct.
void check_entries(const Checks& checks, const Target& target, const Operands& operands,
                   const Selection& selection, bool skips_unheld);

}  // namespace latens
