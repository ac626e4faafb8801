// The entry points of one build.
#include "cpu/attention.h"
#include "cpu/build.h"

namespace latens::cpu::LATENS_ISA {

inline void append_token(const Transfer& transfer, Method method, int64_t token) {
  Place place{};
  if (!transfer.locate(token, place)) return;
  for (const bool second : {false, true}) {
    const Plane& plane = second ? transfer.cache.b : transfer.cache.a;
    const Rows& rows = second ? transfer.b : transfer.a;
    for (place.head = 0; place.head < transfer.cache.heads; ++place.head) {
      for (int first = 0; first < plane.dim; first += kRun) {
        append_run(plane, place, first,
                   {rows.at(token, place.head), rows.dtype, method, transfer.cache.is_latent()});
      }
    }
  }
}

inline void read_token(const Transfer& transfer, int64_t token) {
  Place place{};
  const bool held = transfer.locate(token, place);
  for (const bool second : {false, true}) {
    const Plane& plane = second ? transfer.cache.b : transfer.cache.a;
    const Rows& rows = second ? transfer.b : transfer.a;
    for (place.head = 0; place.head < transfer.cache.heads; ++place.head) {
      for (int first = 0; first < plane.dim; first += kRun) {
        const Run values = held ? read_run(plane, place, first) * plane.global.of(place.head) : Run{};
        store_run(values, rows.at(token, place.head), rows.dtype, first, plane.dim);
      }
    }
  }
}

template <class Parts>
void merge_row(int count, Parts part, const Destination& to, int dim) {
  const RowMerge merge(count, part);
  for (int first = 0; first < dim; first += kRun)
    store_run(merge.run(first, dim), to.out, to.dtype, first, dim);
  to.write_lse(merge.lse());
}

inline void merge_token(const Merge& merge, int64_t token) {
  const auto& [out, lse] = merge.merged;
  for (int head = 0; head < merge.heads; ++head) {
    const auto part = [&](int i) { return part_row(merge.parts[i], token, head); };
    auto* row_lse = lse.data != nullptr ? reinterpret_cast<float*>(lse.at(token, head)) : nullptr;
    merge_row(static_cast<int>(merge.parts.size()), part, {out.at(token, head), row_lse, out.dtype},
              merge.dim);
  }
}

// A unit's slices share out its KV heads and rows, so that a long request is merged on every thread.
inline void merge_splits(const Problem& problem, const WorkList& work, int slice) {
  const Part& unit = work.parts[slice];
  const int rows = problem.row_end(unit) - unit.row_begin;
  for (int index = slice - unit.first_slice; index < rows * problem.cache.heads; index += unit.slices) {
    const int head = index / rows;
    const int row = index % rows;
    const auto part = [&](int i) {
      const Destination from =
          problem.partial(work, unit.partial + i * (unit.row_end - unit.row_begin) + row, head);
      return PartRow{from.out, from.dtype, *from.lse};
    };
    merge_row(unit.splits, part, problem.result(problem.query_row(unit, head, unit.row_begin + row)),
              problem.cache.value_dim());
  }
}

}  // namespace latens::cpu::LATENS_ISA

template <>
const latens::cpu::Build& latens::cpu::table_of<latens::cpu::Build, latens::cpu::LATENS_ISA::kIsa>() {
  using namespace LATENS_ISA;
  static constexpr Build kBuild{append_token, read_token, merge_token, attend, merge_splits};
  return kBuild;
}
