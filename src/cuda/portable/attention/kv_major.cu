// The kernels before and after inverted attention. Atomics order a block's visits, but a row's partial result
// does not depend on its neighbours, and the merge goes in the selection's order.
#include "cuda/common/attention/rows.cuh"
#include "cuda/portable/attention/schedule.h"
#include "cuda/portable/sweep.cuh"

namespace latens::portable {
namespace {

constexpr int kNoVisit = -1;

struct Choice {
  int kv_head;
  int token;
  int request;
  int key_begin;
  int keys;  // that it sees
  int* tally;

  __device__ Choice(const Inversion& inversion, int index) {
    const Selection& selection = inversion.selection;
    kv_head = index / selection.k / selection.tokens;
    token = index / selection.k % selection.tokens;
    const int block = selection.list_of(token, kv_head)[index % selection.k];
    const Item item = selection.item_of(token);
    const int position = item.first_position + item.row_begin / selection.step.group;
    const int end = smaller(selection.step.mask.end(position), item.key_end);
    const bool exists = block >= 0 && block < inversion.blocks;
    request = item.request;
    key_begin = exists ? block * selection.block : end;
    keys = smaller(end - key_begin, selection.block);
    tally = inversion.tally(kv_head, request, block);
  }
};

struct Clear {
  int* counts;
  __device__ void operator()(int64_t job) const { counts[job] = 0; }
};

struct CountVisits : Inversion {
  __device__ void operator()(int64_t job) const {
    const Choice choice(*this, static_cast<int>(job));
    ranks[job] = choice.keys > 0 ? atomicAdd(choice.tally, 1) : kNoVisit;
  }
};

// A block's first visitor finds room for them all.
struct ListStops : Inversion {
  __device__ void operator()(int64_t job) const {
    if (ranks[job] != 0) return;
    const Choice choice(*this, static_cast<int>(job));
    const int count = *choice.tally;
    const int first = *choice.tally = atomicAdd(visit_count(), count);
    Stop* stop = stops + int64_t{choice.kv_head} * max_stops +
                 atomicAdd(stop_count(choice.kv_head), ceil_div(count, stop_visits));
    for (int visit = 0; visit < count; visit += stop_visits) {
      *stop++ = {choice.request, choice.key_begin, first + visit,
                 smaller(stop_visits, count - visit) * selection.step.group};
    }
  }
};

struct ListVisits : Inversion {
  __device__ void operator()(int64_t job) const {
    if (ranks[job] == kNoVisit) return;
    const Choice choice(*this, static_cast<int>(job));
    visits[*choice.tally + ranks[job]] = {choice.token, static_cast<uint32_t>(job * selection.step.group),
                                          static_cast<uint32_t>(choice.keys)};
  }
};

// A job is 16 bytes of one row.
template <DType kType>
struct MergeVisits {
  static constexpr int kInFlight = 8;
  Problem problem;
  Inversion inversion;
  Divisor row_octets;
  Divisor tokens;

  __device__ void operator()(int64_t job) const {
    const Selection& selection = inversion.selection;
    const auto [row, octet] = row_octets.divide(static_cast<int>(job));
    const auto [list, member] = problem.by_group.divide(row);
    const auto [kv_head, token] = tokens.divide(list);
    const int head = kv_head * problem.group + member;
    const bool has_sink = problem.sinks != nullptr &&
                          selection.first_token + token < selection.step.token_start(selection.step.requests);
    const float sink = has_sink ? problem.sinks[head] : -kInfinity;
    float reference = fmaxf(sink, -0x1p126F);
    float total = sink == -kInfinity ? 0 : 1;
    float out[8] = {};
    for (int first = 0; first < selection.k; first += kInFlight) {
      alignas(16) uint32_t pairs[kInFlight][4] = {};
      float lses[kInFlight];
      bool visited[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        visited[i] = first + i < selection.k && inversion.ranks[list * selection.k + first + i] != kNoVisit;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int partial = (list * selection.k + first + i) * problem.group + member;
        const uint4* from =
            reinterpret_cast<const uint4*>(inversion.partial_out) + partial * row_octets.value;
        lses[i] = visited[i] ? inversion.partial_lse[partial] : -kInfinity;
        if (visited[i]) *reinterpret_cast<uint4*>(pairs[i]) = __ldcs(from + octet);
      }
      float largest = reference;
#pragma unroll
      for (const float lse : lses) largest = fmaxf(largest, lse);
      const float shrink = ptx::exp2((reference - largest) * kLog2E);
      reference = largest;
      total *= shrink;
#pragma unroll
      for (float& value : out) value *= shrink;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float weight = ptx::exp2((lses[i] - largest) * kLog2E);
        total += weight;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 pair = tile::unpack<kType>(pairs[i][j]);
          out[2 * j] = fmaf(weight, pair.x, out[2 * j]);
          out[2 * j + 1] = fmaf(weight, pair.y, out[2 * j + 1]);
        }
      }
    }
    const Destination to = problem.result({token, head});
    const float factor = total == 0 ? 0 : __fdividef(problem.cache.b.global.of(kv_head), total);
    tile::store_runs<4, 2>(to, octet / 4 * 32 + octet % 4 * 2, 8,
                           [&](int pair, int i) { return out[2 * pair + i] * factor; });
    if (octet == 0) to.write_lse(reference + __logf(total));
  }
};

}  // namespace

void invert(const Inversion& inversion, Stream stream) {
  sweep(inversion.tally(inversion.selection.lists, 0, 0) - inversion.counts, Clear{inversion.counts}, stream);
  sweep(inversion.choices(), CountVisits{inversion}, stream);
  sweep(inversion.choices(), ListStops{inversion}, stream);
  sweep(inversion.choices(), ListVisits{inversion}, stream);
}

void merge_visits(const Problem& problem, const Inversion& inversion, Stream stream) {
  const Divisor row_octets(problem.cache.b.dim / 8);
  const Divisor tokens(problem.tokens);
  const int64_t jobs = int64_t{problem.tokens} * problem.cache.heads * problem.group * row_octets.value;
  if (problem.q.dtype == DType::kBFloat16) {
    sweep(jobs, MergeVisits<DType::kBFloat16>{problem, inversion, row_octets, tokens}, stream);
  } else {
    sweep(jobs, MergeVisits<DType::kFloat16>{problem, inversion, row_octets, tokens}, stream);
  }
}

}  // namespace latens::portable
