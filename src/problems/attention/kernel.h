// A row of the table from which attention kernels are chosen.
#pragma once

#include <latens/attention.h>

#include "problems/attention/problem.h"
#include "problems/kernel_table.h"

namespace latens {

struct Configuration {
  Tiling tiling;
  Occupancy occupancy;
};

// On a GPU, `configure` and `run` are called with the cache's device current.
struct AttentionKernel {
  const char* name;
  int tile_rows;
  // Whether this is the instantiation for the problem's format and dimensions.
  bool (*suits)(const Problem&);
  // `rows` is how many a request is expected to have for each KV head. Any other count must still work.
  Configuration (*configure)(const Problem&, int rows);
  // Runs every item. Splits are left as partial results.
  void (*run)(const Problem&, const WorkList&, Stream);
  bool takes_fp8_queries = false;  // for any other kernel they are first widened to FP16
  bool finds_max_logits = false;
  bool transforms = false;  // whether it heeds Problem::transform and Problem::residuals

  [[nodiscard]] bool supports(const Problem& problem) const {
    return (transforms || !problem.transform) && suits(problem);
  }
};

// Teams of one member for each KV head and row tile, as many as `workers` can run at once.
inline Tiling team_tiling(Tiling tiles, int workers, int kv_heads, int rows) {
  constexpr int kMaxRowTiles = 4;  // more would idle too many members on a mixed batch's short requests
  tiles.row_tiles = std::clamp(ceil_div(rows, tiles.tile_rows), 1, kMaxRowTiles);
  tiles.teams = std::max(1, workers / (kv_heads * tiles.row_tiles));
  return tiles;
}

}  // namespace latens
