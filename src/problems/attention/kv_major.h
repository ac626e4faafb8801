// KV-major block-sparse prefill, as MiniMax Sparse Attention does it: a block is loaded once, and meets all
// the queries that chose it. Each such pair gives a partial result.
#pragma once

#include "problems/attention/selected.h"

namespace latens {

inline constexpr int kMaxKvMajorBlock = 128;
inline constexpr int kMaxKvMajorRows = 1 << 24;

// A query that chose a block: the first of a group's rows.
struct alignas(8) BlockQuery {
  int token;  // in the slice
  uint32_t partial : 24;
  uint32_t keys : 8;  // of the block, that it sees
};

// A block of one KV head, with some of the queries that chose it.
struct alignas(16) BlockTask {
  int request;
  int key_begin;
  int first_query;
  int rows;
};

// Choices are numbered by KV head, token and place in the list. Each has a group's rows of partial results.
struct KvMajor {
  Selection selection;
  int blocks = 0;  // that a request can have
  int task_queries = 0;
  int max_tasks = 0;  // of a KV head

  int* counts = nullptr;  // the three below, which are zeroed together
  int* ranks = nullptr;   // [choices]: among its block's queries, or -1 if it sees none of the block
  BlockQuery* block_queries = nullptr;
  BlockTask* tasks = nullptr;  // [kv_heads, max_tasks]
  // In q's type, normalized, and without the values' global scale. Of each 32 channels, pair j of octet i
  // lies at place i of octet j, as wgmma's threads hold them.
  std::byte* partial_out = nullptr;
  float* partial_lse = nullptr;

  [[nodiscard]] LATENS_HD int choices() const { return selection.lists * selection.tokens * selection.k; }
  [[nodiscard]] LATENS_HD int* query_count() const { return counts; }
  [[nodiscard]] LATENS_HD int* task_count(int kv_head) const { return counts + 1 + kv_head; }
  // A block's count of queries, and later its first query.
  [[nodiscard]] LATENS_HD int* tally(int kv_head, int request, int block) const {
    return task_count(selection.lists) + (int64_t{kv_head} * selection.step.requests + request) * blocks +
           block;
  }
};

// Runs every task.
struct KvMajorKernel {
  const char* name;
  int task_rows;
  bool (*supports)(const Problem&);
  void (*run)(const Problem&, const KvMajor&, Stream);
};

}  // namespace latens
