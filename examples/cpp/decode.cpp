// Two steps of MLA decode from an NVFP4 cache, on the CPU and on a GPU if there is one.
#include <latens/latens.h>

#include <cmath>
#include <cstdint>
#include <iostream>
#include <memory>
#include <numeric>
#include <vector>

#ifdef WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace {

using latens::Device;
using latens::DType;
using latens::Tensor;

// Stands in for an engine's allocator. On a GPU it gives managed memory, which the host can fill and read.
class Memory {
 public:
  explicit Memory(Device device) : device_(device) {}

  void* allocate(std::size_t bytes) {
#ifdef WITH_CUDA
    if (device_ != Device::cpu()) {
      void* block = nullptr;
      if (cudaMallocManaged(&block, bytes) != cudaSuccess) throw std::bad_alloc();
      return blocks_.emplace_back(block, cudaFree).get();
    }
#endif
    return blocks_.emplace_back(std::make_shared<std::max_align_t[]>(bytes / sizeof(std::max_align_t) + 1))
        .get();
  }

  template <class T>
  Tensor tensor(DType dtype, std::initializer_list<std::int64_t> shape, auto element) {
    const std::int64_t count = std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies());
    auto* data = static_cast<T*>(allocate(count * sizeof(T)));
    for (int index = 0; index < count; ++index) data[index] = static_cast<T>(element(index));
    return {data, dtype, device_, shape};
  }

  void wait() const {
#ifdef WITH_CUDA
    if (device_ != Device::cpu() && cudaDeviceSynchronize() != cudaSuccess)
      throw std::runtime_error("GPU fault");
#endif
  }

 private:
  Device device_;
  std::vector<std::shared_ptr<void>> blocks_;
};

bool decode(Device device) {
  constexpr int kPages = 8;
  constexpr int kPageSize = 64;
  constexpr int kSlots = kPages * kPageSize;
  constexpr int kRequests = 2;
  constexpr int kHeads = 16;
  const auto zero = [](int) { return 0; };
  const auto identity = [](int index) { return index; };
  Memory memory(device);

  // Tokens alternate between latents of 3 and of 6, so that even attention gives 4.5.
  const std::int64_t record = latens::mla_record_bytes(latens::Format::kNVFP4);
  const latens::MLACache cache{memory.tensor<std::uint8_t>(DType::kUInt8, {kPages, kPageSize, record}, zero),
                               latens::Format::kNVFP4};
  const auto latent = [](int index) { return index / 512 % 2 == 0 ? 3 : 6; };
  latens::append(cache, memory.tensor<float>(DType::kFloat32, {kSlots, 512}, latent),
                 memory.tensor<float>(DType::kFloat32, {kSlots, 64}, zero),
                 memory.tensor<int>(DType::kInt32, {kSlots}, identity));
  memory.wait();

  const latens::Operands operands{
      .q = memory.tensor<std::uint16_t>(DType::kBFloat16, {kRequests, kHeads, 512}, zero),
      .q_rope = memory.tensor<std::uint16_t>(DType::kBFloat16, {kRequests, kHeads, 64}, zero),
      .cache = cache,
      .scale = 1 / std::sqrt(192.0F),
      .out = memory.tensor<float>(DType::kFloat32, {kRequests, kHeads, 512}, zero),
      .lse = memory.tensor<float>(DType::kFloat32, {kRequests, kHeads}, zero)};
  const Tensor page_table = memory.tensor<int>(DType::kInt32, {kRequests, kPages / kRequests}, identity);
  const auto batch_of = [&](int keys) {
    return latens::Batch{page_table,
                         memory.tensor<int>(DType::kInt32, {kRequests}, [=](int) { return keys; })};
  };
  const latens::Batch first_step = batch_of(100);
  const latens::Batch second_step = batch_of(200);

  if (const auto reason = latens::Plan::why_not(operands, first_step)) {
    std::cout << *reason << '\n';
    return false;
  }
  latens::Plan plan(operands, first_step);
  plan.initialize({memory.allocate(plan.workspace_size()), plan.workspace_size()}, first_step);
  plan.run(operands);
  plan.update(second_step);
  plan.run(operands);
  memory.wait();

  const float out = *static_cast<const float*>(operands.out.data);
  const float keys = std::exp(*static_cast<const float*>(operands.lse.data));
  std::cout << plan.kernels().front() << ": " << plan.occupancy().blocks << " blocks, "
            << plan.workspace_size() << " bytes of workspace; the mean of " << keys << " latents is " << out
            << '\n';
  return std::abs(out - 4.5F) < 0.01F && std::abs(keys - 200) < 1;
}

}  // namespace

int main() try {
  bool correct = decode(Device::cpu());
#ifdef WITH_CUDA
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) == cudaSuccess && gpus > 0) correct = decode(Device::cuda()) && correct;
#endif
  return correct ? 0 : 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
