// append, read, gather and the widening of queries. A thread takes one run of 16 values.
#include "cuda/portable/attention/schedule.h"
#include "cuda/portable/cache/aligned_append.h"
#include "cuda/portable/portable.h"
#include "cuda/portable/sweep.cuh"

namespace latens::portable {
namespace {

// Jobs are numbered by token, plane, head and run, so that neighbours touch neighbouring bytes.
struct Job {
  int64_t token;
  bool second;  // whether it is of plane b
  int head;
  int first;
};

LATENS_HD int runs_per_token(const CacheView& cache, const Plane& plane) {
  return cache.heads * ceil_div(plane.dim, +kRun);
}

LATENS_HD int runs_per_token(const CacheView& cache) {
  return runs_per_token(cache, cache.a) + runs_per_token(cache, cache.b);
}

__device__ Job job_at(const CacheView& cache, int64_t index) {
  const int64_t token = index / runs_per_token(cache);
  int run = static_cast<int>(index - token * runs_per_token(cache));
  const bool second = run >= runs_per_token(cache, cache.a);
  if (second) run -= runs_per_token(cache, cache.a);
  const int runs_per_head = ceil_div(second ? cache.b.dim : cache.a.dim, +kRun);
  return {token, second, run / runs_per_head, run % runs_per_head * kRun};
}

struct Append {
  Transfer transfer;
  Method method;

  __device__ void operator()(int64_t index) const {
    const Job job = job_at(transfer.cache, index);
    Place place{0, 0, job.head};
    if (!transfer.locate(job.token, place)) return;
    const Rows& rows = job.second ? transfer.b : transfer.a;
    append_run(job.second ? transfer.cache.b : transfer.cache.a, place, job.first,
               {rows.at(job.token, job.head), rows.dtype, method, transfer.cache.is_latent()});
  }
};

// A gather too: `locate` then goes through the page table.
struct Read {
  Transfer transfer;

  __device__ void operator()(int64_t index) const {
    const Job job = job_at(transfer.cache, index);
    const Plane& plane = job.second ? transfer.cache.b : transfer.cache.a;
    const Rows& rows = job.second ? transfer.b : transfer.a;
    Place place{0, 0, job.head};
    const Run values = transfer.locate(job.token, place)
                           ? read_run(plane, place, job.first) * plane.global.of(job.head)
                           : Run{};
    store_run(values, rows.at(job.token, job.head), rows.dtype, job.first, plane.dim);
  }
};

}  // namespace

void append(const Transfer& transfer, Method method, Stream stream) {
  if (aligned_append(transfer, {}, {}, method, stream)) return;
  sweep(transfer.tokens * runs_per_token(transfer.cache), Append{transfer, method}, stream);
}

void read(const Transfer& transfer, Stream stream) {
  sweep(transfer.tokens * runs_per_token(transfer.cache), Read{transfer}, stream);
}

void widen(const Widening& widening, Stream stream) { sweep(widening.jobs(), widening, stream); }

}  // namespace latens::portable
