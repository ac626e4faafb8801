#include "cuda/device.h"
#include "cuda/loop.h"
#include "cuda/runtime.h"

namespace latens::cuda {
namespace {

// Owns what create(&handle) makes.
template <class T, auto kDestroy, class Create>
std::unique_ptr<void, void (*)(void*)> own(const char* what, Create create) {
  T handle = nullptr;
  check(create(&handle), what);
  return {handle, [](void* owned) { kDestroy(static_cast<T>(owned)); }};
}

auto make_event() {
  return own<cudaEvent_t, cudaEventDestroy>(
      "cudaEventCreate", [](auto* event) { return cudaEventCreateWithFlags(event, cudaEventDisableTiming); });
}

}  // namespace

// With unified addressing, mapped memory has one address for host and device.
Loop::Loop()
    : replies_(own<void*, cudaFreeHost>(
          "cudaHostAlloc",
          [](void** to) { return cudaHostAlloc(to, 2 * sizeof(int), cudaHostAllocMapped); })),
      marks_{make_event(), make_event()} {
  check(cudaGetDevice(&device_), "cudaGetDevice");
}

void Loop::repeat(const std::function<void(Stream)>& step, bool changed, Stream stream) {
  if (!graph_ || changed) {
    // The caller's stream may be the default one, which cannot be captured.
    const Handle side = own<cudaStream_t, cudaStreamDestroy>(
        "cudaStreamCreate", [](auto* to) { return cudaStreamCreateWithFlags(to, cudaStreamNonBlocking); });
    auto* const recorder = static_cast<cudaStream_t>(side.get());
    check(cudaStreamBeginCapture(recorder, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
    std::exception_ptr failure;
    try {
      step(recorder);
    } catch (...) {
      failure = std::current_exception();  // the capture must end first
    }
    const Handle graph = own<cudaGraph_t, cudaGraphDestroy>("cudaStreamEndCapture", [&](auto* to) {
      const cudaError_t status = cudaStreamEndCapture(recorder, to);
      if (!failure) return status;
      cudaGetLastError();
      return cudaSuccess;
    });
    if (failure) std::rethrow_exception(failure);
    graph_ = own<cudaGraphExec_t, cudaGraphExecDestroy>("cudaGraphInstantiate", [&](auto* to) {
      return cudaGraphInstantiate(to, static_cast<cudaGraph_t>(graph.get()), 0);
    });
  }
  check(cudaGraphLaunch(static_cast<cudaGraphExec_t>(graph_.get()), static_cast<cudaStream_t>(stream)),
        "cudaGraphLaunch");
}

void Loop::mark(int reply, Stream stream) {
  check(cudaEventRecord(static_cast<cudaEvent_t>(marks_.at(reply).get()), static_cast<cudaStream_t>(stream)),
        "cudaEventRecord");
}

void Loop::wait(int reply) const {
  check(cudaEventSynchronize(static_cast<cudaEvent_t>(marks_.at(reply).get())), "cudaEventSynchronize");
}

Loop::~Loop() {
  PreviousContext previous;
  try {
    previous = enter_device(device_);  // in a thread with no context, the runtime would make one on GPU 0
  } catch (const Error&) {
    return;  // the runtime is shutting down
  }
  // A step that was queued ahead still writes its reply.
  for (Handle& mark : marks_) {
    cudaEventSynchronize(static_cast<cudaEvent_t>(mark.get()));
    mark.reset();
  }
  graph_.reset();
  replies_.reset();
  leave_device(previous);
}

}  // namespace latens::cuda
