// Writes the bytes that `encode_run` does. A decode step appends a few tokens in each layer and waits for
// them, so a thread makes one trip to memory, and lanes share NVFP4's scale search until there is work for
// all.
#include "cuda/portable/cache/aligned_append.h"

#include <cuda_fp8.h>

#include <algorithm>
#include <bit>
#include <functional>
#include <limits>

#include "core/divisor.h"
#include "cuda/common/hadamard.cuh"
#include "cuda/ptx/division.cuh"
#include "cuda/ptx/load_store.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime.h"

namespace latens::portable {
namespace {

constexpr int kThreads = 128;
constexpr int kVector = 8;  // a thread's values, in every format but NVFP4

struct Job {
  struct Side {
    Plane plane;
    Rows rows;
    int row_bits;  // a row has 2^row_bits threads, of which the last may be idle
    Plane residual;
    Transform transform;  // of keys, from this plane's first channel on
  };

  Side sides[2];
  unsigned first_blocks;  // those of sides[0]
  Slots slots;
  int rows;
  uint32_t cache_slots;
  Divisor heads;
  Divisor page_size;
  int searcher_bits;  // 2^searcher_bits searchers share the candidate scales of an NVFP4 block
  Method method;
  bool mla;
};

// One thread's place in a row. A thread with nothing to write still loads and computes, from the first row if
// it has none: a branch would make its loads wait for the slot's.
class Worker {
 public:
  __device__ Worker(const Job& job, const Job::Side& side, unsigned block) : job_(job), side_(side) {
    const uint64_t thread = uint64_t{block} * kThreads + threadIdx.x;
    const auto row = static_cast<int>(thread >> side.row_bits);
    has_row_ = row < job.rows;
    rank_ = static_cast<unsigned>(thread) & ((1U << side.row_bits) - 1);
    const auto [token, head] = job.heads.divide(has_row_ ? row : 0);
    token_ = token;
    head_ = head;
  }

  [[nodiscard]] __device__ unsigned rank() const { return rank_; }  // among the row's threads
  [[nodiscard]] __device__ const Plane& plane() const { return refines_ ? side_.residual : side_.plane; }
  [[nodiscard]] __device__ const Job::Side& side() const { return side_; }
  [[nodiscard]] __device__ const std::byte* row() const { return side_.rows.at(token_, head_); }

  // Values `first`, `first + kStep` and so on, or past the row's end its first ones. The members below need
  // this. `load_more(head)` joins the same trip to memory.
  template <class Number, int kCount, int kStep = 1, bool kTransforms = false>
  __device__ Pack<float, kCount> load(int first) {
    return load<Number, kCount, kStep, kTransforms>(first, [](int /*head*/) {});
  }

  template <class Number, int kCount, int kStep, bool kTransforms, class LoadMore>
  __device__ Pack<float, kCount> load(int first, LoadMore load_more) {
    using Bits = typename Number::Bits;
    inside_ = has_row_ && first < plane().dim;
    const Bits* from = reinterpret_cast<const Bits*>(row()) + (inside_ ? first : 0);
    const auto* slot = reinterpret_cast<const uint32_t*>(job_.slots.data + token_ * job_.slots.stride);
    if (kTransforms && side_.transform) {  // these are cold, and would be asked for only once the values came
      for (const float* array : {side_.transform.scales, side_.transform.mean}) {
        if (array != nullptr)
          ptx::prefetch_to_l2(array + head_ * side_.transform.key_dim + (inside_ ? first : 0));
      }
    }
    ptx::wait_for_prior_kernel();
    ptx::let_next_kernel_start();
    Pack<Bits, kCount> bits;
    if constexpr (kStep == 1) {
      bits = *reinterpret_cast<const Pack<Bits, kCount>*>(from);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) bits.at[i] = from[i * kStep];
    }
    // As halves, since widening an int32 would wait for it.
    slot_ = slot[0];
    slot_high_ = job_.slots.dtype == DType::kInt64 ? slot[1] : 0;
    global_ = plane().global.of(head_);
    load_more(head_);
    Pack<float, kCount> values;
#pragma unroll
    for (int i = 0; i < kCount; ++i) values.at[i] = Number::decode(bits.at[i]);
    if (!kTransforms || !side_.transform) return values;
    return common::rotate_across_lanes<kStep>(
        side_.transform.standardized<kStep>(values, head_, inside_ ? first : 0),
        hadamard::block_runs(plane().dim));
  }

  // After the cache's own plane: whether the warp has residuals to write, which `plane` then is.
  __device__ bool turn_to_residuals() {
    if (refines_ || side_.residual.codes.data == nullptr) return false;
    inside_ = writes() && place().offset == 0;
    refines_ = true;
    return __any_sync(~0U, inside_);
  }

  [[nodiscard]] __device__ float global() const { return global_; }
  [[nodiscard]] __device__ bool writes() const {
    return inside_ && slot_high_ == 0 && slot_ < job_.cache_slots;
  }

  [[nodiscard]] __device__ Place place() const {
    const auto [page, offset] = job_.page_size.divide(static_cast<int>(slot_));
    return {page, offset, head_};
  }

  // Writes piece `index` of the row's codes.
  template <class Codes>
  __device__ void store(unsigned index, const Codes& codes) const {
    reinterpret_cast<Codes*>(codes_at(plane(), place()))[index] = codes;
  }

 private:
  const Job& job_;
  const Job::Side& side_;
  unsigned rank_;
  int token_;
  int head_;
  bool has_row_;
  bool inside_ = false;
  bool refines_ = false;
  uint32_t slot_ = 0;
  uint32_t slot_high_ = 0;
  float global_ = 1;
};

// Whether ptx::FloatDivisor serves values whose `largest_bits` are these, for this scale and its products
// with any E4M3. NaN and infinity are not.
__device__ __forceinline__ bool is_ordinary(int largest, float scale) {
  return largest < static_cast<int>(bits_of(0x1p60F)) && scale >= 0x1p-30F && scale <= 0x1p30F;
}

__device__ __forceinline__ uint16_t e4m3_pair(float low, float high) {
#if __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
#else
  return E4M3::encode(low) | E4M3::encode(high) << 8;
#endif
}

// The scale of the fp8_block block that `lanes` neighbours hold.
__device__ __forceinline__ float block_scale(const Job& job, const Pack<float, kVector>& values, int lanes) {
  float largest = 0;
#pragma unroll
  for (const float value : values.at) largest = fmaxf(largest, fabsf(value));  // passes over NaN
  for (int distance = 1; distance < lanes; distance *= 2)
    largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, distance));
  return job.mla ? fp8_block::mla_scale(largest) : fp8_block::key_scale(largest);
}

template <class Number, Format kFormat>
__device__ __forceinline__ void append_16_bit(Worker& worker) {
  const auto values = worker.load<Number, kVector>(static_cast<int>(worker.rank() * kVector));
  Pack<uint32_t, kVector / 2> pairs;
#pragma unroll
  for (int i = 0; i < kVector / 2; ++i)
    pairs.at[i] = common::pack<common::operand_type(kFormat)>(values.at[2 * i], values.at[2 * i + 1]);
  if (worker.writes()) worker.store(worker.rank(), pairs);
}

template <class Number, bool kBlockScales, bool kTransforms = false>
__device__ __forceinline__ void append_8_bit(const Job& job, Worker& worker) {
  auto values = worker.load<Number, kVector, 1, kTransforms>(static_cast<int>(worker.rank() * kVector));
  float scale = worker.global();
  if constexpr (kBlockScales) {
    constexpr int kMlaLanes = fp8_block::kMlaBlock / kVector;
    const int lanes = job.mla ? kMlaLanes : 1 << job.sides[0].row_bits;
    scale = block_scale(job, values, lanes);
    if (worker.writes() && (worker.rank() & (lanes - 1)) == 0) {
      const auto block = static_cast<int>(worker.rank() / kMlaLanes);
      *reinterpret_cast<float*>(fp8_scale_at(worker.plane(), worker.place(), block)) = scale;
    }
  }
  const auto encode = [&](auto divide) {
    Pack<uint16_t, kVector / 2> pairs;
#pragma unroll
    for (int i = 0; i < kVector / 2; ++i)
      pairs.at[i] = e4m3_pair(divide(values.at[2 * i]), divide(values.at[2 * i + 1]));
    return pairs;
  };
  while (true) {
    const auto pairs = is_ordinary(largest_bits(values), scale)
                           ? encode([by = ptx::FloatDivisor(scale)](float value) { return by.divide(value); })
                           : encode([&](float value) { return value / scale; });
    if (worker.writes()) worker.store(worker.rank(), pairs);
#pragma unroll
    for (int i = 0; i < kVector; ++i)
      values.at[i] -=
          rounded_product(E4M3::decode(static_cast<uint8_t>(pairs.at[i / 2] >> i % 2 * 8)), scale);
    if (!kTransforms || !worker.turn_to_residuals()) return;
  }
}

// These are out of line, so that the usual path's instructions lie together.
__device__ __noinline__ void append_rare_block(const Plane& plane, Place place, int first, Source source) {
  encode_run(plane, place, first, source);
}

__device__ __noinline__ void append_rare_block(const Job::Side& side, Place place, int first, Run values,
                                               Method method) {
  encode_refined(side.plane, side.residual, side.transform, place, first, values, method);
}

// A searcher of 1 or 4 lanes holds an NVFP4 block, and lane i has every kLanes-th value from i on. So 4 lanes
// hold the quarters that nvfp4::squared_error sums, in its order.
template <int kLanes>
struct Nvfp4Searcher {
  static constexpr int kValues = nvfp4::kBlock / kLanes;
  // Of the search's candidates. A small append runs its code once, so there it must be short.
  static constexpr int kUnrolled = kLanes == 1 ? nvfp4::kSearchBelow + 1 + nvfp4::kSearchAbove : 1;
  using Values = Pack<float, kValues>;

  int searcher;
  int searchers;  // neighbours, each of which tries some of the candidates

  template <class T, class Combine>
  __device__ static T reduce(T value, Combine combine) {
#pragma unroll
    for (int distance = kLanes / 2; distance > 0; distance /= 2)
      value = combine(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }

  __device__ static float sum(const Values& values) { return reduce(tree_sum(values), std::plus{}); }
  __device__ static float inverse(float scale) { return ptx::FloatDivisor(scale).inverse(); }

  [[nodiscard]] __device__ uint64_t least(uint64_t key) const {
#pragma unroll 1
    for (int distance = kLanes; distance < kLanes * searchers; distance *= 2)
      key = min(key, __shfl_xor_sync(~0U, key, distance));
    return key;
  }

  // Moved to the low end of float32's exponent, a small float's bits are its value times a power of two.
  __device__ static float decode_scale(int scale) { return float_of(scale << 20) * 0x1p120F; }
  __device__ static float decode_value(uint32_t code) {
    return float_of((code & 7) << 22 | code >> 3 << 31) * 0x1p126F;
  }
  __device__ static uint32_t encode_value(float x) {
    return bits_of(E2M1::round(fminf(fabsf(x), E2M1::kMax)) * 0x1p-126F) >> 22 | bits_of(x) >> 31 << 3;
  }

  __device__ static float squared_error(const Values& magnitudes, float scale, bool may_saturate) {
    const float factor = inverse(scale);
    Values errors;
#pragma unroll
    for (int i = 0; i < kValues; ++i) {
      const float scaled = rounded_product(magnitudes.at[i], factor);
      const float code = E2M1::round(may_saturate ? fminf(scaled, E2M1::kMax) : scaled);
      const float error = fmaf(-code, scale, magnitudes.at[i]);
      errors.at[i] = rounded_product(error, error);
    }
    return sum(errors);
  }

  __device__ static Values in_units(Values values, float global) {
    const ptx::FloatDivisor divisor(global);
#pragma unroll
    for (float& value : values.at) value = divisor.divide(value);
    return values;
  }

  [[nodiscard]] __device__ int search(Values values, int nearest) const {
#pragma unroll
    for (float& value : values.at) value = fabsf(value);
    uint64_t best = ~uint64_t{0};  // an error's bits, then 0 for the nearest scale and else the scale
#pragma unroll kUnrolled
    for (int first = -nvfp4::kSearchBelow; first <= nvfp4::kSearchAbove; first += searchers) {
      const int offset = first + searcher;
      const int scale = nearest + offset;
      const float error = squared_error(values, decode_scale(scale), kLanes > 1 || offset <= 0);
      const uint64_t key = uint64_t{bits_of(error)} << 32 | static_cast<uint32_t>(offset == 0 ? 0 : scale);
      if (offset <= nvfp4::kSearchAbove && scale >= 1 && scale <= E4M3::kMaxCode) best = min(best, key);
    }
    best = least(best);
    return static_cast<int>(best) == 0 ? nearest : static_cast<int>(best);
  }

  // Where searchers share a block, a warp has too few to rotate. So each searcher loads another, and then
  // takes its own from its neighbour. `query` gets the block's part of the transform's, if that has one.
  template <class Number>
  __device__ static Values load_transformed(Worker& worker, int block, Values& query) {
    const int others = hadamard::block_runs(worker.plane().dim) - 1;
    const auto lane = static_cast<int>(threadIdx.x % 32);
    const int moved = (block ^ lane / kLanes) & others;
    const auto first = [&](int of) { return of * nvfp4::kBlock + lane % kLanes; };
    Values values = worker.load<Number, kValues, kLanes, true>(first(block ^ moved), [&](int head) {
      const Transform& transform = worker.side().transform;
      if (transform.query != nullptr && first(block) < worker.plane().dim)
        query = transform.query_at<kValues, kLanes>(head, first(block));
    });
    if constexpr (kLanes > 1) {
#pragma unroll
      for (float& value : values.at) value = __shfl_xor_sync(~0U, value, moved * kLanes);
    }
    return values;
  }

  __device__ static Run whole_block(const Values& values) {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = __shfl_sync(~0U, values.at[i / kLanes], i % kLanes, kLanes);
    return run;
  }

  template <class Number, bool kTransforms>
  __device__ static void append(const Job& job, Worker& worker) {
    const int searcher_bits = kLanes == 1 ? 0 : job.searcher_bits;
    const auto lane = static_cast<int>(worker.rank() % kLanes);
    const auto searcher = static_cast<int>(worker.rank() / kLanes & ((1U << searcher_bits) - 1));
    const auto block = static_cast<int>(worker.rank() / kLanes >> searcher_bits);
    const int first = block * nvfp4::kBlock;
    const Nvfp4Searcher team{searcher, 1 << searcher_bits};
    Values query{};
    Values values = kTransforms ? load_transformed<Number>(worker, block, query)
                                : worker.load<Number, kValues, kLanes>(first + lane);
    const float global = worker.global();
    const auto writes = [&] { return lane == 0 && searcher == 0 && worker.writes(); };
    if (kTransforms && __any_sync(~0U, !is_ordinary(largest_bits(values), global))) [[unlikely]] {
      const Run run = whole_block(values);
      if (writes()) append_rare_block(worker.side(), worker.place(), first, run, job.method);
      return;
    }
    const Values exact = values;
    if constexpr (kTransforms) {
#pragma unroll
      for (float& value : values.at) value += rounded_product(value, kNvfp4Excess);
    }
    const Transform& transform = worker.side().transform;
#pragma unroll 1
    for (bool is_aware = kTransforms && transform.is_score_aware(job.method);; is_aware = false) {
      const int largest = reduce(largest_bits(values), [](int a, int b) { return max(a, b); });
      int scale = max(1, +e4m3_pair(ptx::FloatDivisor(E2M1::kMax * global).divide(float_of(largest)), 0));
      if (is_aware) {
        const nvfp4::ScoreAwareSearch<Nvfp4Searcher> search(team, in_units(values, global),
                                                            transform.tilted(query, values));
        scale = search.run(scale, values, global);
      } else if (job.method == Method::kSearch) {
        scale = team.search(in_units(values, global), scale);
      }

      const ptx::FloatDivisor divisor(decode_scale(scale) * global);
      Pack<uint32_t, 2> codes{};
#pragma unroll
      for (int i = 0; i < kValues; ++i) {
        const uint32_t code = encode_value(divisor.divide(values.at[i]));
        codes.at[i * kLanes / 8] |= code << 4 * (i * kLanes % 8);
        values.at[i] = exact.at[i] - rounded_product(decode_value(code) * decode_scale(scale), global);
      }
      for (uint32_t& word : codes.at) word = reduce(largest == 0 ? 0 : word << 4 * lane, std::bit_or{});
      if (writes()) {
        if (!kTransforms && !is_ordinary(largest, global)) {
          return append_rare_block(worker.plane(), worker.place(), first,
                                   {worker.row(), job.sides[0].rows.dtype, job.method, job.mla});
        }
        worker.store(block, codes);
        *nvfp4_scale_at(worker.plane(), worker.place(), block) =
            static_cast<std::byte>(largest == 0 ? 0 : scale);
      }
      if (!kTransforms || !worker.turn_to_residuals()) return;
    }
  }
};

// `kFormat` is the cache's, and `kLanes` is that of NVFP4's searchers.
template <class Number, Format kFormat, int kLanes, bool kTransforms>
__global__ void __launch_bounds__(kThreads) append_kernel(const __grid_constant__ Job job) {
  const bool second = blockIdx.x >= job.first_blocks;
  Worker worker(job, job.sides[second], blockIdx.x - (second ? job.first_blocks : 0));
  if constexpr (kFormat == Format::kNVFP4) {
    if (second && job.mla) return append_8_bit<Number, false, kTransforms>(job, worker);
    Nvfp4Searcher<kLanes>::template append<Number, kTransforms>(job, worker);
  } else if constexpr (kFormat == Format::kFP8Block) {
    if (second) return append_16_bit<Number, Format::kBF16>(worker);
    append_8_bit<Number, true>(job, worker);
  } else if constexpr (kFormat == Format::kFP8) {
    append_8_bit<Number, false, kTransforms>(job, worker);
  } else {
    static_assert(is_16_bit(kFormat));
    append_16_bit<Number, kFormat>(worker);
  }
}

template <class Number>
auto kernel_for(Format format, bool shares_blocks, bool transforms) -> void (*)(Job) {
  return common::PairFormats::dispatch(format, [&]<Format kFormat>() {
    constexpr int kSharers = kFormat == Format::kNVFP4 ? 4 : 1;
    const auto pick = [&]<bool kTransforms>() {
      return shares_blocks ? append_kernel<Number, kFormat, kSharers, kTransforms>
                           : append_kernel<Number, kFormat, 1, kTransforms>;
    };
    return transforms ? pick.template operator()<traits_of(kFormat).has_global_scale>()
                      : pick.template operator()<false>();
  });
}

bool is_aligned(const void* address, int64_t strides, int bytes) {
  return (reinterpret_cast<uintptr_t>(address) | strides) % bytes == 0;
}

bool suits(const Plane& plane, const Rows& rows, DType dtype) {
  const Paged& codes = plane.codes;
  return plane.dim == 0 || (rows.dtype == dtype && plane.dim % kVector == 0 && plane.block <= 32 * kVector &&
                            rows.address_bits() % 16 == 0 &&
                            is_aligned(codes.data, codes.page_stride | codes.token_stride | codes.head_stride,
                                       is_16_bit(plane.format) ? 16 : 8));
}

// How many lanes share an NVFP4 block. More of them end sooner only while the GPU has lanes to spare.
int lanes_per_block(const Transfer& transfer, Method method) {
  const CacheView& cache = transfer.cache;
  if (cache.format() != Format::kNVFP4) return 1;
  const int64_t blocks =
      transfer.tokens * cache.heads * (cache.a.dim + (cache.is_latent() ? 0 : cache.b.dim)) / nvfp4::kBlock;
  const int busy = 256 * cuda::sm_count();  // threads
  const int64_t spare = busy / std::max<int64_t>(blocks, 1);
  if (spare < 4) return 1;
  return method == Method::kSearch ? static_cast<int>(std::bit_floor(std::min<uint64_t>(spare, 32))) : 4;
}

}  // namespace

bool aligned_append(const Transfer& transfer, const Transform& transform, const Residuals& residuals,
                    Method method, Stream stream) {
  constexpr int64_t kMost = std::numeric_limits<int>::max();
  const CacheView& cache = transfer.cache;
  const DType dtype = transfer.a.dtype;
  const int64_t slots = int64_t{cache.num_pages} * cache.page_size;
  if (!common::PairFormats::has(cache.format())) return false;
  if (slots > kMost || !suits(cache.a, transfer.a, dtype) || !suits(cache.b, transfer.b, dtype)) return false;
  if (!suits(residuals.a, transfer.a, dtype) || !suits(residuals.b, transfer.b, dtype)) return false;

  const int lanes = lanes_per_block(transfer, method);
  const auto side = [&](const Plane& plane, const Rows& rows, const Plane& residual, const Transform& own) {
    const int threads =
        plane.format == Format::kNVFP4 ? plane.dim / nvfp4::kBlock * lanes : plane.dim / kVector;
    return Job::Side{plane, rows, std::countr_zero(std::bit_ceil(static_cast<unsigned>(threads))), residual,
                     own};
  };
  Job job{.sides = {side(cache.a, transfer.a, residuals.a, transform),
                    side(cache.b, transfer.b, residuals.b,
                         cache.is_latent() ? transform.from(cache.a.dim) : Transform{})},
          .first_blocks = 0,
          .slots = transfer.slots,
          .rows = static_cast<int>(transfer.tokens * cache.heads),
          .cache_slots = static_cast<uint32_t>(slots),
          .heads = Divisor(cache.heads),
          .page_size = Divisor(cache.page_size),
          .searcher_bits = lanes > 1 ? std::countr_zero(lanes / 4U) : 0,
          .method = method,
          .mla = cache.is_latent()};
  const auto blocks_of = [&](const Job::Side& of) {
    return of.plane.dim > 0 ? ceil_div<int64_t>(int64_t{job.rows} << of.row_bits, kThreads) : 0;
  };
  const int64_t blocks = blocks_of(job.sides[0]) + blocks_of(job.sides[1]);
  if (blocks > kMost) return false;
  job.first_blocks = static_cast<unsigned>(blocks_of(job.sides[0]));

  const auto kernel = (dtype == DType::kBFloat16 ? kernel_for<BF16>
                       : dtype == DType::kFloat16
                           ? kernel_for<FP16>
                           : kernel_for<FP32>)(cache.format(), lanes > 1, static_cast<bool>(transform));
  cuda::launch(kernel, {dim3(static_cast<unsigned>(blocks)), kThreads, 0, stream, /*pdl=*/true}, job);
  return true;
}

}  // namespace latens::portable
