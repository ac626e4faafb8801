// cp.async, TMA and the mbarriers on which they complete.
#include <deque>
#include <unordered_map>
#include <vector>

#include "emulator.h"

namespace emulator {
namespace {

// 16 bytes or fewer. Without `from` they are zeros.
struct Piece {
  std::byte* to;
  const void* from;
  int size;
  int bytes;

  void land() const {
    std::memset(to, 0, bytes);
    if (size > 0) std::memcpy(to, from, size);
  }
};

struct Groups {
  std::deque<std::vector<Piece>> committed;
  std::vector<Piece> open;
};

struct InFlight {
  std::vector<Piece> pieces;
  int bytes = 0;
  int holds = 0;
};

std::unordered_map<int, Groups> by_thread;
std::unordered_map<Mbarrier*, InFlight> by_barrier;

Groups& own_groups() { return by_thread[warp_in_cluster() * kLanes + lane()]; }

Piece spoil(uint32_t to, const void* from, int size, int bytes, int rank = rank_in_cluster()) {
  if (to % bytes != 0 || (size > 0 && reinterpret_cast<uintptr_t>(from) % bytes != 0))
    fail("a copy is not aligned");
  return {static_cast<std::byte*>(std::memset(shared_at(to, bytes, rank), 0xFF, bytes)), from, size, bytes};
}

struct TensorMap {
  const std::byte* data;
  uint64_t sizes[4];
  uint64_t strides[4];
  uint32_t box[4];
  int swizzle;
};
static_assert(sizeof(TensorMap) <= sizeof(CUtensorMap));

}  // namespace

void copy_async(uint32_t to, const void* from, int size, int bytes) {
  own_groups().open.push_back(spoil(to, from, size, bytes));
}

void commit_copies() { own_groups().committed.push_back(std::exchange(own_groups().open, {})); }

void land_copies(int pending_groups) {
  if (by_thread.empty()) return;
  for (auto& groups = own_groups().committed; std::ssize(groups) > pending_groups; groups.pop_front()) {
    for (const Piece& piece : groups.front()) piece.land();
  }
}

void forget_copies() {
  by_thread.clear();
  by_barrier.clear();
}

void Mbarrier::arrive(int more_bytes) {
  if (pending == 0) fail("an mbarrier has too many arrivals");
  bytes += more_bytes;
  --pending;
  settle();
}

void Mbarrier::settle() {
  const auto flight = by_barrier.find(this);
  if (pending > 0 || bytes != 0 || (flight != by_barrier.end() && flight->second.holds > 0)) return;
  if (flight != by_barrier.end()) fail("an mbarrier's phase ended before its copies");
  pending = expected;
  phase ^= 1;
}

void Mbarrier::hold_for_copies() {
  InFlight& flight = by_barrier[this];
  commit_copies();
  for (const auto& group : std::exchange(own_groups().committed, {}))
    flight.pieces.insert(flight.pieces.end(), group.begin(), group.end());
  ++flight.holds;
  ++copies;
}

bool Mbarrier::has_passed(uint32_t parity) {
  if (const auto flight = by_barrier.extract(this)) {
    for (const Piece& piece : flight.mapped().pieces) piece.land();
    bytes -= flight.mapped().bytes;
    settle();
  }
  return phase != parity;
}

void tma_load(uint32_t to, const void* from, int bytes, Mbarrier& done) {
  if (bytes % 16 != 0) fail("a bulk copy is no multiple of 16 bytes");
  InFlight& flight = by_barrier[&done];
  for (int byte = 0; byte < bytes; byte += 16)
    flight.pieces.push_back(spoil(to + byte, static_cast<const std::byte*>(from) + byte, 16, 16));
  flight.bytes += bytes;
  ++done.copies;
}

void tma_load(uint32_t to, const void* encoded, const int (&corner)[4], uint32_t barrier, int rank) {
  const auto& map = *static_cast<const TensorMap*>(encoded);
  if (to % 128 != 0) fail("a box's place is not aligned to 128 bytes");
  auto& done = *reinterpret_cast<Mbarrier*>(shared_at(barrier, sizeof(Mbarrier), rank));
  InFlight& flight = by_barrier[&done];
  for (uint32_t row = 0; row < map.box[1] * map.box[2] * map.box[3]; ++row) {
    const uint32_t within[] = {0, row % map.box[1], row / map.box[1] % map.box[2],
                               row / map.box[1] / map.box[2]};
    const std::byte* from = map.data;
    int64_t left = (map.sizes[0] - corner[0]) * map.strides[0];
    for (int axis = 0; axis < 4; ++axis) {
      const uint64_t place = int64_t{corner[axis]} + within[axis];
      from += place * map.strides[axis];
      if (place >= map.sizes[axis]) left = 0;
    }
    for (int byte = 0; std::cmp_less(byte, map.box[0] * map.strides[0]);
         byte += 16, to += 16, flight.bytes += 16) {
      const int size = static_cast<int>(std::clamp<int64_t>(left - byte, 0, 16));
      flight.pieces.push_back(spoil(swizzled(to, map.swizzle), from + byte, size, 16, rank));
    }
  }
  ++done.copies;
}

// With the limits of cuTensorMapEncodeTiled's documentation.
CUresult encode_tensor_map(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t, void* data,
                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t* box,
                           const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  TensorMap map{};
  map.data = static_cast<const std::byte*>(data);
  map.swizzle = swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 16 << swizzle;
  bool valid = reinterpret_cast<uintptr_t>(data) % 16 == 0;
  for (int axis = 0; axis < 4; ++axis) {
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
    map.strides[axis] = axis > 0 ? strides[axis - 1] : type == CU_TENSOR_MAP_DATA_TYPE_UINT64 ? 8 : 1;
    valid &=
        sizes[axis] > 0 && box[axis] > 0 && box[axis] <= 256 && (axis == 0 || map.strides[axis] % 16 == 0);
  }
  const auto row = static_cast<int64_t>(box[0] * map.strides[0]);
  if (map.swizzle != 0 && row < map.swizzle) fail("a swizzled box is narrower than its span");
  if (!valid || row % 16 != 0 || (map.swizzle != 0 && row > map.swizzle)) return CUDA_ERROR_INVALID_VALUE;
  std::memcpy(encoded, &map, sizeof(map));
  return CUDA_SUCCESS;
}

}  // namespace emulator
