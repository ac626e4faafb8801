// `append`, `read` and `gather` on a cache with a transform.
#pragma once

#include "formats/transfer.h"
#include "problems/transform/rotating.h"

namespace latens::transform {

struct Transferring {
  Transfer transfer;
  TransformedCache cache;

  struct Column {
    Place place;
    bool is_held;
  };

  [[nodiscard]] Grid grid() const {
    const CacheView& view = cache.view;
    return {transfer.tokens, view.heads, {view.a.dim, view.b.dim}, {true, cache.is_key(true)}};
  }

  [[nodiscard]] LATENS_HD Column column(RunAt at) const {
    Place place{0, 0, at.head};
    const bool is_held = transfer.locate(at.token, place);
    return {place, is_held};
  }

  [[nodiscard]] LATENS_HD const Rows& rows(RunAt at) const { return at.second ? transfer.b : transfer.a; }
};

struct Append : Transferring {
  Method method;

  [[nodiscard]] LATENS_HD Run load(RunAt at, const Column& /*column*/) const {
    const Run values = load_run(rows(at).at(at.token, at.head), rows(at).dtype, at.first, at.first + kRun);
    if (!cache.is_key(at.second)) return values;
    return cache.transform.standardized(values, at.head, cache.channel(at.second, at.first));
  }

  LATENS_HD void store(RunAt at, const Column& column, const Run& values) const {
    if (column.is_held) cache.encode(at.second, column.place, at.first, values, method);
  }
};

struct Read : Transferring {
  // A gather stands in for attention, which uses the residuals of a request's first page alone.
  [[nodiscard]] LATENS_HD Run load(RunAt at, const Column& column) const {
    if (!column.is_held) return {};
    const bool refines = transfer.paged.requests == 0 || transfer.paged.find(at.token).position == 0;
    return cache.decode(at.second, column.place, at.first, refines);
  }

  LATENS_HD void store(RunAt at, const Column& column, Run values) const {
    if (cache.is_key(at.second) && column.is_held)
      values = cache.transform.restored(values, at.head, cache.channel(at.second, at.first));
    store_run(values, rows(at).at(at.token, at.head), rows(at).dtype, at.first, at.first + kRun);
  }
};

}  // namespace latens::transform
