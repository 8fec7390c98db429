// The doubles' streams, events and copies.

#include <unistd.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "tests/gpu/doubles/machine.h"

// NOLINTBEGIN(readability-identifier-naming): the names are CUDA's.

// It lasts as long as the process.
struct CUstream_st {
  explicit CUstream_st(int index) : gpu(index) {
    std::thread([this] { Run(); }).detach();
  }

  [[noreturn]] void Run() {
    for (std::unique_lock lock(mutex);;) {
      changed.wait(lock, [this] { return !queue.empty(); });
      // Long enough for code that does not wait to run ahead.
      lock.unlock();
      std::this_thread::sleep_for(std::chrono::microseconds(50));
      for (lock.lock(); !queue.empty(); ++finished, changed.notify_all()) {
        std::function<void()> work = std::move(queue.front());
        queue.pop_front();
        lock.unlock();
        std::exchange(work, nullptr)();
        lock.lock();
      }
    }
  }

  void Await() {
    std::unique_lock lock(mutex);
    changed.wait(lock,
                 [this, target = enqueued] { return finished >= target; });
  }

  const int gpu;
  std::atomic<int> kernels = 0;
  std::atomic<bool> capturing = false;
  std::mutex mutex;  // Guards all below.
  std::condition_variable changed;
  std::deque<std::function<void()>> queue;
  int64_t enqueued = 0;
  int64_t finished = 0;
};

struct CUevent_st {
  struct Counts {
    std::atomic<int64_t> recorded;
    std::atomic<int64_t> fired;
  };
  Counts& counts() const { return *reinterpret_cast<Counts*>(file->data()); }

  std::shared_ptr<muster::doubles::SharedFile> file;
  int gpu = 0;
  unsigned flags = 0;
};

// NOLINTEND(readability-identifier-naming)

namespace muster::doubles {
namespace {

struct Streams {
  std::mutex mutex;
  std::vector<cudaStream_t> all;
  std::map<int, cudaStream_t> defaults;
};

Streams& TheStreams() {
  static auto* const streams = new Streams();
  return *streams;
}

CUstream_st& Resolve(cudaStream_t stream) {
  if (stream != nullptr) return *stream;
  const std::lock_guard lock(TheStreams().mutex);
  cudaStream_t& usual = TheStreams().defaults[CurrentGpu()];
  if (usual == nullptr)
    usual = TheStreams().all.emplace_back(new CUstream_st(CurrentGpu()));
  return *usual;
}

std::vector<cudaStream_t> StreamsOf(std::optional<int> gpu) {
  const std::lock_guard lock(TheStreams().mutex);
  std::vector<cudaStream_t> streams = TheStreams().all;
  std::erase_if(streams, [gpu](cudaStream_t stream) {
    return gpu && stream->gpu != gpu;
  });
  return streams;
}

}  // namespace

void Enqueue(cudaStream_t stream, std::function<void()> work) {
  CUstream_st& resolved = Resolve(stream);
  if (resolved.capturing) Violation("work went into a graph, and never ran");
  const std::lock_guard lock(resolved.mutex);
  resolved.queue.push_back(std::move(work));
  ++resolved.enqueued;
  resolved.changed.notify_all();
}

int GpuOf(cudaStream_t stream) { return Resolve(stream).gpu; }

void SynchronizeGpu(const char* caller, int gpu) {
  // With peer access, it waits for the process's other GPUs too.
  for (cudaStream_t stream : StreamsOf(std::nullopt)) {
    if (stream->kernels > 0)
      Violation(std::string(caller) + " would wait for an NCCL kernel");
    if (stream->gpu == gpu) stream->Await();
  }
}

std::shared_ptr<void> PendKernel(cudaStream_t stream) {
  CUstream_st& resolved = Resolve(stream);
  for (cudaStream_t other : StreamsOf(resolved.gpu)) {
    if (other != &resolved && other->kernels > 0)
      Violation("NCCL has work on two streams of one GPU");
  }
  ++resolved.kernels;
  return std::shared_ptr<CUstream_st>(
      &resolved, [](cudaStream_t held) { --held->kernels; });
}

// NOLINTBEGIN(readability-i*): the names are CUDA's.
extern "C" {

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream,
                                      unsigned /*flags*/) {
  const std::lock_guard lock(TheStreams().mutex);
  *stream = TheStreams().all.emplace_back(new CUstream_st(CurrentGpu()));
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  CUstream_st& resolved = Resolve(stream);
  const std::lock_guard lock(resolved.mutex);
  return resolved.finished == resolved.enqueued ? cudaSuccess
                                                : cudaErrorNotReady;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream,
                                   cudaStreamCaptureMode /*mode*/) {
  Resolve(stream).capturing = true;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  Resolve(stream).capturing = false;
  *graph = nullptr;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream,
                                  cudaStreamCaptureStatus* status) {
  *status = Resolve(stream).capturing ? cudaStreamCaptureStatusActive
                                      : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (Resolve(stream).capturing)
    Violation("a stream was waited for during its capture");
  if (Resolve(stream).kernels > 0)
    Violation("cudaStreamSynchronize would wait for an NCCL kernel");
  Resolve(stream).Await();
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  SynchronizeGpu("cudaDeviceSynchronize", CurrentGpu());
  return cudaSuccess;
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function,
                               void* argument) {
  Enqueue(stream, [=] { function(argument); });
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from,
                              size_t from_pitch, size_t width, size_t height,
                              cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  if (width > to_pitch || width > from_pitch) return cudaErrorInvalidPitchValue;
  const size_t to_size = (height - 1) * to_pitch + width;
  const size_t from_size = (height - 1) * from_pitch + width;
  if (!Fits(to, to_size) || !Fits(from, from_size))
    return cudaErrorInvalidValue;
  if (width > 1024 && IsOn("copy-error")) return cudaErrorECCUncorrectable;
  Enqueue(stream, [=, pending = PendWrite(to, to_size)] {
    char* const target = Access(to, to_size, /*on_gpu=*/false);
    const char* const source = Access(from, from_size, /*on_gpu=*/false);
    for (size_t row = 0; row < height; ++row)
      std::memcpy(target + row * to_pitch, source + row * from_pitch, width);
  });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, size, from, size, size, 1, kind, stream);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t size,
                            cudaStream_t stream) {
  Enqueue(stream, [=, pending = PendWrite(to, size)] {
    std::memset(Access(to, size, /*on_gpu=*/true), value, size);
  });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{SharedFile::Create(sizeof(CUevent_st::Counts)),
                          CurrentGpu(), flags};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  if (event->gpu != GpuOf(stream)) return cudaErrorInvalidResourceHandle;
  Enqueue(stream, [copy = *event, number = ++event->counts().recorded] {
    copy.counts().fired = number;
  });
  return cudaSuccess;
}

// One that was never recorded has fired.
cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->counts().fired == event->counts().recorded ? cudaSuccess
                                                           : cudaErrorNotReady;
}

cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t* handle,
                                  cudaEvent_t event) {
  if (event->flags != (cudaEventInterprocess | cudaEventDisableTiming))
    return cudaErrorInvalidResourceHandle;
  *handle = {};
  std::memcpy(handle->reserved, &event->file->handle(),
              sizeof(SharedFile::Handle));
  return cudaSuccess;
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event,
                                   cudaIpcEventHandle_t handle) {
  SharedFile::Handle source;
  std::memcpy(static_cast<void*>(&source), handle.reserved, sizeof(source));
  std::shared_ptr<SharedFile> file =
      source.pid == getpid() || IsOn("no-event-ipc") ? nullptr
                                                     : SharedFile::Open(source);
  if (file == nullptr) return cudaErrorInvalidResourceHandle;
  *event = new CUevent_st{std::move(file), CurrentGpu()};
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-i*)

}  // namespace muster::doubles
