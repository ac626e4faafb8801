// The depths in a tree mask, which a window needs. They are found once a call, and not for every score.
#pragma once

#include "problems/attention/planner.h"
#include "problems/attention/problem.h"

namespace latens {

// Takes every `step`-th of an item's tokens, from its `first`.
LATENS_HD void measure_depths(const Problem& problem, const Request* requests, const Item& item, int first,
                              int step) {
  if (!item.leads) return;
  const Tree& tree = problem.tree;
  const int width = smaller(tree.width, requests[item.request].tokens);
  const int end = item.first_token + ceil_div(problem.row_end(item), problem.group);
  for (int token = item.first_token + item.row_begin / problem.group + first; token < end; token += step) {
    int seen = 0;
    for (int other = 0; other < width; ++other) seen += tree.sees[token * tree.stride + other] != 0 ? 1 : 0;
    tree.depths[token] = static_cast<uint8_t>(larger(seen - 1, 0));
  }
}

}  // namespace latens
