// Exact top-k. A block holds a piece of a row in registers, finds its k-th rank a byte at a time, and writes
// the winners in order. The winners of a longer row's pieces form a shorter row, which goes round again.
// Order is kept throughout, so a tie goes to the lower index.
#include "core/arena.h"
#include "cuda/portable/indexer/selection.h"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

// Entries for each thread: few where time goes to waiting, and many where it goes to instructions.
constexpr int kFew = 8;
constexpr int kMany = 32;
constexpr int most_threads(int each) { return each == kFew ? 1024 : 512; }
constexpr int kPiece = kMany * most_threads(kMany);
static_assert(kPiece >= 2 * kMaxK && kPiece <= 1 << 16);  // or a round could leave a row as long as it was

struct alignas(8) Candidate {
  uint32_t rank;
  int index;
};

struct Round {
  int number = 0;
  int width = 0;            // of a row of its input
  int pieces = 0;           // in such a row
  const Candidate* from{};  // null in the first round, which reads the scores
  Candidate* to{};          // null in the last, which writes the result
};

// Takes every rank above `high`, and the first `need` of those from `low` to `high`.
struct Bar {
  uint32_t low;
  uint32_t high;
  int need;

  [[nodiscard]] __device__ bool ties(uint32_t rank) const { return rank - low <= high - low; }
};

struct Shared {
  alignas(16) int histograms[4][256 + 4];  // bin 256 takes what is not at the bar, which spares a branch
  int2 counts[32];                         // of each warp's ranks above the bar and at it
};

__device__ int lane() { return static_cast<int>(threadIdx.x % 32); }
__device__ int warp_sum(int value) { return static_cast<int>(__reduce_add_sync(~0U, value)); }

// Narrows the bar to the bin of its last entry, and returns whether it must be narrowed further. Every warp
// works this out for itself, which saves a barrier.
__device__ bool narrow(Bar& bar, const int* histogram, int shift) {
  const auto* quads = reinterpret_cast<const int4*>(histogram) + 2 * lane();
  const int bins[] = {quads[0].x, quads[0].y, quads[0].z, quads[0].w,
                      quads[1].x, quads[1].y, quads[1].z, quads[1].w};
  int sum = 0;
#pragma unroll
  for (const int count : bins) sum += count;
  int from_here = sum;  // in this lane's bins and all higher ones
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int other = __shfl_down_sync(~0U, from_here, step);
    if (lane() + step < 32) from_here += other;
  }
  const uint32_t enough = __ballot_sync(~0U, from_here >= bar.need);
  if (enough == 0) return false;  // the piece has fewer than k to take
  int need = bar.need - (from_here - sum);
  int bin = 7;
  int count = bins[7];
#pragma unroll
  for (int i = 6; i >= 0; --i) {
    if (count < need) {
      need -= count;
      count = bins[bin = i];
    }
  }
  const int owner = 31 - __clz(static_cast<int>(enough));
  bar.high -= static_cast<uint32_t>(255 - 8 * owner - __shfl_sync(~0U, bin, owner)) << shift;
  bar.low = max(bar.high >> shift << shift, kNeverTaken + 1);
  bar.need = __shfl_sync(~0U, need, owner);
  return __shfl_sync(~0U, count, owner) > bar.need;
}

// Lists the places of the ranks that pass the bar, in order, and returns their number.
template <int kEach>
__device__ int list_winners(const uint32_t (&ranks)[kEach], Bar bar, int first_place, Shared& shared,
                            uint16_t* winners) {
  const int warp = static_cast<int>(threadIdx.x / 32);
  int above = 0;
  int tied = 0;
#pragma unroll
  for (const uint32_t rank : ranks) {
    above += rank > bar.high ? 1 : 0;
    tied += bar.ties(rank) ? 1 : 0;
  }
  const int2 mine{warp_sum(above), warp_sum(tied)};
  if (lane() == 0) shared.counts[warp] = mine;
  __syncthreads();
  const int2 counts = lane() < static_cast<int>(blockDim.x / 32) ? shared.counts[lane()] : int2{};
  above = warp_sum(lane() < warp ? counts.x : 0);
  tied = warp_sum(lane() < warp ? counts.y : 0);
  if (mine.x > 0 || (mine.y > 0 && tied < bar.need)) {
    const uint32_t lower_lanes = (1U << lane()) - 1;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const uint32_t passing = __ballot_sync(~0U, ranks[i] >= bar.low);
      if (passing == 0) continue;
      const uint32_t over = __ballot_sync(~0U, ranks[i] > bar.high);
      const int tied_before = tied + __popc(passing & ~over & lower_lanes);
      if (ranks[i] > bar.high || (ranks[i] >= bar.low && tied_before < bar.need)) {
        winners[above + __popc(over & lower_lanes) + smaller(tied_before, bar.need)] = first_place + 32 * i;
      }
      above += __popc(over);
      tied += __popc(passing & ~over);
    }
  }
  __syncthreads();
  return warp_sum(counts.x) + smaller(warp_sum(counts.y), bar.need);
}

template <int kEach>
__global__ void __launch_bounds__(most_threads(kEach), 1024 / most_threads(kEach))
    topk_kernel(const __grid_constant__ Ranking ranking, const __grid_constant__ Round round) {
  __shared__ Shared shared;
  extern __shared__ uint16_t winners[];  // k places in the piece
  const int thread = static_cast<int>(threadIdx.x);
  const int threads = static_cast<int>(blockDim.x);
  for (int i = thread; i < 256 + 4; i += threads) reinterpret_cast<int4*>(shared.histograms)[i] = {};
  const int row = static_cast<int>(blockIdx.x / round.pieces);
  const int first = static_cast<int>(blockIdx.x % round.pieces) * kPiece;
  const int token = row / ranking.heads;
  const int head = row % ranking.heads;
  ptx::wait_for_prior_kernel();
  ptx::let_next_kernel_start();

  int length = ranking.length_of(token);
  for (int i = 0; i < round.number; ++i) length = ceil_div(length, kPiece) * ranking.k;
  if (round.to != nullptr && first >= length) return;
  const auto* scores = reinterpret_cast<const float*>(ranking.scores.at(token, head));
  const Candidate* candidates = round.from + (round.number > 0 ? int64_t{row} * round.width : 0);
  const auto ranked = [&](float score, int index) {
    return ranking.keeps(index, length) ? kAlwaysTaken : rank_of(score);
  };

  const int first_place = thread / 32 * 32 * kEach + lane();
  const int start = first + first_place;
  const bool idle = start - lane() >= length;
  uint32_t ranks[kEach] = {};
  if (round.number > 0) {
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (32 * i < length - start) ranks[i] = (candidates + start)[32 * i].rank;
    }
  } else if (!idle) {
    // Two loops, so that every load is under way before the first is needed.
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (32 * i < length - start) ranks[i] = bits_of((scores + start)[32 * i]);
    }
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      ranks[i] = 32 * i < length - start ? ranked(float_of(ranks[i]), start + 32 * i) : kNeverTaken;
    }
  }
  __syncthreads();

  Bar bar{kNeverTaken + 1, kAlwaysTaken, ranking.k};
#pragma unroll 1
  for (int shift = 24; shift >= 0; shift -= 8) {
    int* histogram = shared.histograms[shift / 8];
    if (!idle) {
#pragma unroll
      for (const uint32_t rank : ranks) {
        atomicAdd(histogram + (bar.ties(rank) ? __byte_perm(rank, 0, 0x4440 + shift / 8) : 256), 1);
      }
    }
    __syncthreads();
    if (!narrow(bar, histogram, shift)) break;
  }

  const int taken = list_winners(ranks, bar, first_place, shared, winners);
  for (int i = thread; i < ranking.k; i += threads) {
    Candidate winner{kNeverTaken, -1};
    if (i < taken) {
      winner.index = first + winners[i];
      if (round.number > 0) {
        winner = candidates[winner.index];
      } else if (round.to != nullptr) {
        winner.rank = ranked(scores[winner.index], winner.index);
      }
    }
    if (round.to != nullptr) {
      round.to[int64_t{blockIdx.x} * ranking.k + i] = winner;
    } else {
      reinterpret_cast<int*>(ranking.out.at(token, head))[i] = winner.index;
    }
  }
}

// Calls `visit` with each round, and returns the bytes of scratch that they use.
template <class Visit>
std::size_t for_each_round(const Ranking& ranking, void* scratch, Visit visit) {
  Arena arena(scratch);
  for (Round round{.width = ranking.columns};; ++round.number) {
    round.pieces = larger(ceil_div(round.width, kPiece), 1);
    const int64_t blocks = int64_t{ranking.tokens} * ranking.heads * round.pieces;
    round.to = round.pieces > 1 ? arena.take<Candidate>(blocks * ranking.k) : nullptr;
    visit(round, blocks);
    if (round.pieces == 1) return arena.used();
    round.from = round.to;
    round.width = round.pieces * ranking.k;
  }
}

}  // namespace

std::size_t topk_scratch(const Ranking& ranking) {
  return for_each_round(ranking, nullptr, [](const Round&, int64_t) {});
}

void topk(const Ranking& ranking, void* scratch, Stream stream) {
  const int multiprocessors = cuda::sm_count();
  for_each_round(ranking, scratch, [&](const Round& round, int64_t blocks) {
    const int width = smaller(larger(round.width, 1), kPiece);
    const bool few = width <= kFew * (blocks <= multiprocessors ? most_threads(kFew) : 64);
    const int threads = round_up(ceil_div(width, few ? kFew : kMany), 32);
    const int bytes = ranking.k * static_cast<int>(sizeof(uint16_t));
    cuda::launch(few ? topk_kernel<kFew> : topk_kernel<kMany>,
                 {dim3(static_cast<unsigned>(blocks)), threads, bytes, stream, /*pdl=*/true}, ranking, round);
  });
}

}  // namespace latens::portable
