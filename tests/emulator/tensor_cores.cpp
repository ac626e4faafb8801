// mma.sync and wgmma, from the PTX ISA's figures of their fragments. Sums are in plain float32.
#include <array>
#include <deque>
#include <unordered_map>
#include <vector>

#include "emulator.h"
#include "formats/numbers.h"

namespace emulator {
namespace {

constexpr int kDepthBytes = 32;

int size_of(Number type) { return type == Number::kE4M3 ? 1 : 2; }

float number_at(const void* address, Number type) {
  static const auto e4m3 = [] {
    std::array<float, 256> values;
    for (int code = 0; code < 256; ++code) values[code] = latens::E4M3::decode(code);
    return values;
  }();
  if (type == Number::kE4M3) return e4m3[*static_cast<const uint8_t*>(address)];
  const uint16_t bits = *static_cast<const uint16_t*>(address);
  return type == Number::kBF16 ? latens::BF16::decode(bits) : std::bit_cast<_Float16>(bits);
}

// Where byte `byte` of a row of A's 16 lies: in a lane, and in its four registers.
const std::byte* in_fragments(const uint32_t (&registers)[kLanes][4], int row, int byte) {
  const uint32_t& word = registers[row % 8 * 4 + byte % 16 / 4][byte / 16 * 2 + row / 8];
  return reinterpret_cast<const std::byte*>(&word) + byte % 4;
}

// 16 bytes: along the depth of `row`, or with `by_rows` along eight columns of depth `row`.
const std::byte* chunk_of(const Descriptor& matrix, int row, int chunk, bool by_rows) {
  const int span = matrix.swizzle;
  uint32_t offset = 0;
  if (span == 0) {
    const auto [eights, chunks] = by_rows ? std::pair(matrix.leading_bytes, matrix.stride_bytes)
                                          : std::pair(matrix.stride_bytes, matrix.leading_bytes);
    offset = row % 8 * 16 + row / 8 * eights + chunk * chunks;
  } else {
    offset = row % 8 * span + row / 8 * matrix.stride_bytes + 16 * chunk % span +
             16 * chunk / span * matrix.leading_bytes;
  }
  return shared_at(swizzled(matrix.address + offset, span), 16);
}

struct Issued {
  Wgmma wgmma;
  bool a_in_registers;
  float* sums[kLanes];
  uint32_t a[kLanes][4];

  void run() const {
    const int size = size_of(wgmma.type);
    const int depth = kDepthBytes / size;
    float b[32][256];
    for (int row = 0; row < (wgmma.b_by_rows ? depth : wgmma.columns); ++row) {
      for (int chunk = 0; chunk < (wgmma.b_by_rows ? wgmma.columns / 8 : 2); ++chunk) {
        const std::byte* from = chunk_of(wgmma.b, row, chunk, wgmma.b_by_rows);
        for (int i = 16 / size * chunk; i < 16 / size * (chunk + 1); ++i, from += size)
          (wgmma.b_by_rows ? b[row][i] : b[i][row]) = number_at(from, wgmma.type);
      }
    }
    for (int row = 0; row < 16; ++row) {
      float products[256];
      std::fill_n(products, wgmma.columns, 0.0F);
      for (int byte = 0; byte < kDepthBytes; byte += size) {
        const int own_row = static_cast<int>(threadIdx.x / kLanes % 4 * 16 + row);
        const float value =
            number_at(a_in_registers ? in_fragments(a, row, byte)
                                     : chunk_of(wgmma.a, own_row, byte / 16, false) + byte % 16,
                      wgmma.type);
        for (int column = 0; column < wgmma.columns; ++column)
          products[column] += value * b[byte / size][column];
      }
      for (int column = 0; column < wgmma.columns; ++column) {
        float& sum = sums[row % 8 * 4 + column % 8 / 2][column / 8 * 4 + row / 8 * 2 + column % 2];
        sum = (wgmma.fresh ? 0 : sum) + products[column];
      }
    }
  }
};

// A warp's. Each lane counts for itself, as they need not meet until they wait.
struct Queue {
  std::deque<Issued> issued;
  int finished = 0;
  int counts[kLanes] = {};
  std::deque<int> group_ends;  // by lane 0
};
std::unordered_map<int, Queue> queues;

}  // namespace

void issue(const Wgmma& wgmma, float* sums, const uint32_t* a_registers) {
  Queue& queue = queues[warp_in_cluster()];
  const int index = queue.counts[lane()]++ - queue.finished;
  if (index == std::ssize(queue.issued)) queue.issued.push_back({wgmma, a_registers != nullptr, {}, {}});
  Issued& issued = queue.issued[index];
  if (issued.wgmma.b.address != wgmma.b.address) fail("a warp's lanes disagree on a wgmma");
  issued.sums[lane()] = sums;
  if (a_registers != nullptr) std::memcpy(issued.a[lane()], a_registers, sizeof(issued.a[0]));
}

void commit_wgmmas() {
  Queue& queue = queues[warp_in_cluster()];
  if (lane() == 0) queue.group_ends.push_back(queue.counts[0]);
}

void finish_wgmmas(int pending_groups) {
  exchange(pending_groups);
  Queue& queue = queues[warp_in_cluster()];
  for (; lane() == 0 && std::ssize(queue.group_ends) > pending_groups; queue.group_ends.pop_front()) {
    for (; queue.finished < queue.group_ends.front(); ++queue.finished, queue.issued.pop_front())
      queue.issued.front().run();
  }
  exchange(pending_groups);
}

void forget_wgmmas() { queues.clear(); }

void mma(Number type, float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  using Fragments = std::array<uint32_t, 6>;
  const Exchange& lanes = exchange(Fragments{a[0], a[1], a[2], a[3], b0, b1});
  const auto number = [&](int from, int word, int half) {
    return number_at(lanes.slots[from].bytes + 4 * word + 2 * half, type);
  };
  for (int i = 0; i < 4; ++i) {
    float sum = 0;
    for (int k = 0; k < 16; ++k) {
      sum += number(lane() / 4 * 4 + k % 8 / 2, k / 8 * 2 + i / 2, k % 2) *
             number((lane() % 4 * 2 + i % 2) * 4 + k % 8 / 2, 4 + k / 8, k % 2);
    }
    sums[i] += sum;
  }
}

}  // namespace emulator
