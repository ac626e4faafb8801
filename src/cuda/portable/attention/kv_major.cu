// The kernels before and after KV-major attention. Atomics order the queries that chose a block, but a row's
// partial result does not depend on its neighbours, and the merge goes in the selection's order.
#include "cuda/common/attention/rows.cuh"
#include "cuda/portable/attention/schedule.h"
#include "cuda/portable/sweep.cuh"

namespace latens::portable {
namespace {

constexpr int kNoQuery = -1;

struct Choice {
  int kv_head;
  int token;
  int request;
  int key_begin;
  int keys;  // that it sees
  int* tally;

  __device__ Choice(const KvMajor& kv_major, int index) {
    const Selection& selection = kv_major.selection;
    kv_head = index / selection.k / selection.tokens;
    token = index / selection.k % selection.tokens;
    const int block = selection.list_of(token, kv_head)[index % selection.k];
    const Item item = selection.item_of(token);
    const int position = item.first_position + item.row_begin / selection.step.group;
    const int end = smaller(selection.step.mask.end(position), item.key_end);
    const bool exists = block >= 0 && block < kv_major.blocks;
    request = item.request;
    key_begin = exists ? block * selection.block : end;
    keys = smaller(end - key_begin, selection.block);
    tally = kv_major.tally(kv_head, request, block);
  }
};

struct Clear {
  int* counts;
  __device__ void operator()(int64_t job) const { counts[job] = 0; }
};

struct CountQueries : KvMajor {
  __device__ void operator()(int64_t job) const {
    const Choice choice(*this, static_cast<int>(job));
    ranks[job] = choice.keys > 0 ? atomicAdd(choice.tally, 1) : kNoQuery;
  }
};

// A block's first query finds room for them all.
struct ListTasks : KvMajor {
  __device__ void operator()(int64_t job) const {
    if (ranks[job] != 0) return;
    const Choice choice(*this, static_cast<int>(job));
    const int count = *choice.tally;
    const int first = *choice.tally = atomicAdd(query_count(), count);
    BlockTask* task = tasks + int64_t{choice.kv_head} * max_tasks +
                      atomicAdd(task_count(choice.kv_head), ceil_div(count, task_queries));
    for (int block_query = 0; block_query < count; block_query += task_queries) {
      *task++ = {choice.request, choice.key_begin, first + block_query,
                 smaller(task_queries, count - block_query) * selection.step.group};
    }
  }
};

struct ListQueries : KvMajor {
  __device__ void operator()(int64_t job) const {
    if (ranks[job] == kNoQuery) return;
    const Choice choice(*this, static_cast<int>(job));
    block_queries[*choice.tally + ranks[job]] = {
        choice.token, static_cast<uint32_t>(job * selection.step.group), static_cast<uint32_t>(choice.keys)};
  }
};

// A job is 16 bytes of one row.
template <DType kType>
struct MergeBlocks {
  static constexpr int kInFlight = 8;
  Problem problem;
  KvMajor kv_major;
  Divisor row_octets;
  Divisor tokens;

  __device__ void operator()(int64_t job) const {
    const Selection& selection = kv_major.selection;
    const auto [row, octet] = row_octets.divide(static_cast<int>(job));
    const auto [list, member] = problem.by_group.divide(row);
    const auto [kv_head, token] = tokens.divide(list);
    const int head = kv_head * problem.group + member;
    const bool has_sink = problem.sinks != nullptr &&
                          selection.first_token + token < selection.step.token_start(selection.step.requests);
    const float sink = has_sink ? problem.sinks[head] : -kInfinity;
    float running_max = fmaxf(sink, -0x1p126F);
    float total = sink == -kInfinity ? 0 : 1;
    float out[8] = {};
    for (int first = 0; first < selection.k; first += kInFlight) {
      alignas(16) uint32_t pairs[kInFlight][4] = {};
      float lses[kInFlight];
      bool chosen[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        chosen[i] = first + i < selection.k && kv_major.ranks[list * selection.k + first + i] != kNoQuery;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int partial = (list * selection.k + first + i) * problem.group + member;
        const uint4* from = reinterpret_cast<const uint4*>(kv_major.partial_out) + partial * row_octets.value;
        lses[i] = chosen[i] ? kv_major.partial_lse[partial] : -kInfinity;
        if (chosen[i]) *reinterpret_cast<uint4*>(pairs[i]) = __ldcs(from + octet);
      }
      float largest = running_max;
#pragma unroll
      for (const float lse : lses) largest = fmaxf(largest, lse);
      const float rescale = ptx::exp2((running_max - largest) * kLog2E);
      running_max = largest;
      total *= rescale;
#pragma unroll
      for (float& value : out) value *= rescale;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float coefficient = ptx::exp2((lses[i] - largest) * kLog2E);
        total += coefficient;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const float2 pair = common::unpack<kType>(pairs[i][j]);
          out[2 * j] = fmaf(coefficient, pair.x, out[2 * j]);
          out[2 * j + 1] = fmaf(coefficient, pair.y, out[2 * j + 1]);
        }
      }
    }
    const Destination to = problem.result({token, head});
    const float factor = total == 0 ? 0 : __fdividef(problem.cache.b.global.of(kv_head), total);
    common::store_runs<4, 2>(to, octet / 4 * 32 + octet % 4 * 2, 8,
                             [&](int pair, int i) { return out[2 * pair + i] * factor; });
    if (octet == 0) to.write_lse(running_max + __logf(total));
  }
};

}  // namespace

void list_kv_major(const KvMajor& kv_major, Stream stream) {
  sweep(kv_major.tally(kv_major.selection.lists, 0, 0) - kv_major.counts, Clear{kv_major.counts}, stream);
  sweep(kv_major.choices(), CountQueries{kv_major}, stream);
  sweep(kv_major.choices(), ListTasks{kv_major}, stream);
  sweep(kv_major.choices(), ListQueries{kv_major}, stream);
}

void merge_blocks(const Problem& problem, const KvMajor& kv_major, Stream stream) {
  const Divisor row_octets(problem.cache.b.dim / 8);
  const Divisor tokens(problem.tokens);
  const int64_t jobs = int64_t{problem.tokens} * problem.cache.heads * problem.group * row_octets.value;
  if (problem.q.dtype == DType::kBFloat16) {
    sweep(jobs, MergeBlocks<DType::kBFloat16>{problem, kv_major, row_octets, tokens}, stream);
  } else {
    sweep(jobs, MergeBlocks<DType::kFloat16>{problem, kv_major, row_octets, tokens}, stream);
  }
}

}  // namespace latens::portable
