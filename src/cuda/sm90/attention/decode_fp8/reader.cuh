// A stage's codes on their way to registers as E4M3.
#pragma once

#include "cuda/sm90/attention/decode_fp8/config.cuh"

namespace latens::sm90 {

// Reads one plane of a warp's 16 keys. A step is 64 channels, of which a thread has 16 of two keys.
template <class Config>
class RunReader {
  using Stage = typename Config::Stage;
  using Layout = typename Stage::Layout;
  static constexpr int kScaledSteps = Config::kFormat == Format::kNVFP4 ? Stage::kDim / 64 : 0;

  // A record has every fourth block's scales side by side, and so a thread's.
  using Scales = Pack<uint32_t, Stage::kIsRecord ? Stage::kQuarter / 4 : Stage::kDim / 64>;

 public:
  using Codes = Pack<uint4, 2>;  // of its two keys
  using Lookups = Pack<uint2, 2>;

  // The first of a thread's keys, in an order that keeps the lanes of one load in different banks.
  __device__ static int key_of(int warp, int lane) {
    constexpr int kSpan = Layout::kSpan;
    constexpr uint32_t kSwizzledOrder = kSpan == 32 ? 0x76543210 : kSpan == 64 ? 0x76325410 : 0x73516240;
    constexpr uint32_t kLinearOrder = kSpan % 32 != 0   ? 0x73516240
                                      : kSpan % 64 != 0 ? 0x75643120
                                                        : 0x76543210;
    constexpr uint32_t kOrder = Layout::kSwizzled ? kSwizzledOrder : kLinearOrder;
    return 16 * (warp % 4) + static_cast<int>(kOrder >> (lane & ~3) & 7);
  }

  RunReader() = default;
  __device__ RunReader(Stage& stage, bool of_values, const Tables<Config::kFormat>* tables, int key, int quad)
      : rows_(stage.bytes + (of_values ? Stage::kValues : 0)), tables_(tables), key_(key), quad_(quad) {
    const int start = of_values ? Stage::kValueScales : Stage::kKeyScales;
#pragma unroll
    for (int i = 0; i < 2 && kScaledSteps > 0; ++i)
      scales_[i] =
          stage.template scales<Scales>(start, key + 8 * i, Stage::kIsRecord ? Stage::kQuarter * quad : 0);
  }

  [[nodiscard]] __device__ Codes codes(int step) const {
    Codes codes;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (step < kScaledSteps) {
        const auto nibbles = read<uint2>(i, 32 * step);
        codes.at[i] = {nibbles.x, nibbles.y, 0, 0};
      } else {
        codes.at[i] = read<uint4>(i, 64 * step - 32 * kScaledSteps);
      }
    }
    return codes;
  }

  // It reads nothing of the stage.
  [[nodiscard]] __device__ Lookups lookups(int step) const {
    Lookups lookups{};
#pragma unroll
    for (int i = 0; i < 2 && step < kScaledSteps; ++i)
      lookups.at[i] =
          tables_->of(scales_[i].at[Stage::kIsRecord ? step / 4 : step], Stage::kIsRecord ? step % 4 : quad_);
    return lookups;
  }

  // Gives the A operands of two wgmmas.
  __device__ static void decode(const Codes& both, const Lookups& lookups, int step,
                                uint32_t (&halves)[2][4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4& codes = both.at[i];
      const bool is_scaled = step < kScaledSteps;
      const uint2 low = is_scaled ? look_up(codes.x, lookups.at[i]) : uint2{codes.x, codes.y};
      const uint2 high = is_scaled ? look_up(codes.y, lookups.at[i]) : uint2{codes.z, codes.w};
      halves[0][i] = low.x;
      halves[0][i + 2] = low.y;
      halves[1][i] = high.x;
      halves[1][i + 2] = high.y;
    }
  }

 private:
  template <class Word>
  [[nodiscard]] __device__ Word read(int key, int byte) const {
    return *reinterpret_cast<const Word*>(
        rows_ + Layout::moved(Layout::at(key_, quad_ * int{sizeof(Word)}), 8 * key, byte));
  }

  const std::byte* rows_;
  const Tables<Config::kFormat>* tables_;
  int key_;
  int quad_;
  Scales scales_[2];
};

}  // namespace latens::sm90
