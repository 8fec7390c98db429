#include "collectives/cuda/cuda_library.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <limits>
#include <map>

#include "collectives/base/mutex.h"
#include "collectives/base/status_macros.h"
#include "collectives/cuda/shared_library.h"

namespace muster::collectives {
namespace {

struct CudaSymbols {
  SharedLibrary driver{"libcuda.so.1"};
  MUSTER_IMPORT(driver, cuCtxGetCurrent);
  MUSTER_IMPORT(driver, cuCtxSetCurrent);
  MUSTER_IMPORT(driver, cuDriverGetVersion);

  // What is used here is the same in both versions.
  SharedLibrary OpenRuntime() const {
    int version = 13000;
    if (cuDriverGetVersion != nullptr) cuDriverGetVersion(&version);
    return version < 13000
               ? OpenGpuLibrary({"libcudart.so.12"})
               : OpenGpuLibrary({"libcudart.so.13", "libcudart.so.12"});
  }

  SharedLibrary runtime = OpenRuntime();
  MUSTER_IMPORT(runtime, cudaDeviceGetByPCIBusId);
  MUSTER_IMPORT(runtime, cudaDeviceGetPCIBusId);
  MUSTER_IMPORT(runtime, cudaDeviceSynchronize);
  MUSTER_IMPORT(runtime, cudaDriverGetVersion);
  MUSTER_IMPORT(runtime, cudaEventCreateWithFlags);
  MUSTER_IMPORT(runtime, cudaEventDestroy);
  MUSTER_IMPORT(runtime, cudaEventQuery);
  MUSTER_IMPORT(runtime, cudaEventRecord);
  MUSTER_IMPORT(runtime, cudaFree);
  MUSTER_IMPORT(runtime, cudaGetDeviceCount);
  MUSTER_IMPORT(runtime, cudaGetErrorString);
  MUSTER_IMPORT(runtime, cudaGetLastError);
  MUSTER_IMPORT(runtime, cudaHostAlloc);
  MUSTER_IMPORT(runtime, cudaIpcCloseMemHandle);
  MUSTER_IMPORT(runtime, cudaIpcGetEventHandle);
  MUSTER_IMPORT(runtime, cudaIpcGetMemHandle);
  MUSTER_IMPORT(runtime, cudaIpcOpenEventHandle);
  MUSTER_IMPORT(runtime, cudaIpcOpenMemHandle);
  MUSTER_IMPORT(runtime, cudaMalloc);
  MUSTER_IMPORT(runtime, cudaMemcpy2DAsync);
  MUSTER_IMPORT(runtime, cudaMemcpyAsync);
  MUSTER_IMPORT(runtime, cudaMemsetAsync);
  MUSTER_IMPORT(runtime, cudaPointerGetAttributes);
  MUSTER_IMPORT(runtime, cudaSetDevice);
  MUSTER_IMPORT(runtime, cudaStreamCreateWithFlags);
  MUSTER_IMPORT(runtime, cudaStreamIsCapturing);
  MUSTER_IMPORT(runtime, cudaStreamQuery);
  MUSTER_IMPORT(runtime, cudaStreamSynchronize);
};

template <typename... Parts>
absl::Status CannotUseGpus(const Parts&... parts) {
  return absl::FailedPreconditionError(
      absl::StrCat("Cannot use a GPU: ", parts..., "."));
}

template <typename Handle>
std::string BytesOfHandle(const Handle& handle) {
  return {reinterpret_cast<const char*>(&handle), sizeof(handle)};
}

template <typename Handle>
absl::StatusOr<Handle> HandleFrom(absl::string_view bytes) {
  Handle handle = {};
  if (bytes.size() != sizeof(handle)) {
    return absl::InvalidArgumentError("a CUDA IPC handle has the wrong size");
  }
  std::memcpy(&handle, bytes.data(), sizeof(handle));
  return handle;
}

template <typename T>
absl::StatusOr<T> ValueIf(const absl::Status& status, T value) {
  if (!status.ok()) return status;
  return value;
}

class CudaRuntime final : public Cuda, private CudaSymbols {
 public:
  absl::Status Initialize() {
    if (runtime.loaded() && !runtime.status().ok())
      return CannotUseGpus(runtime.status().message());
    int version = 0;
    if (runtime.loaded()
            ? cudaDriverGetVersion(&version) == cudaSuccess && version == 0
            : !driver.loaded()) {
      return CannotUseGpus("this machine has no NVIDIA driver");
    }
    if (!runtime.loaded()) {
      return CannotUseGpus(
          "no CUDA runtime that the driver can run, libcudart.so.13 or "
          "libcudart.so.12, is on the library path or in "
          "MUSTER_GPU_LIBRARY_PATH");
    }
    const cudaError_t result = cudaGetDeviceCount(&count_);
    if (result == cudaErrorNoDevice) {
      const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
      return visible == nullptr
                 ? CannotUseGpus("this machine has none")
                 : CannotUseGpus("CUDA_VISIBLE_DEVICES is \"", visible,
                                 "\", which leaves none");
    }
    if (result != cudaSuccess) return CannotUseGpus(cudaGetErrorString(result));
    return driver.status().ok() ? absl::OkStatus()
                                : CannotUseGpus(driver.status().message());
  }

  int count() const override { return count_; }

  absl::StatusOr<std::string> BusIdOf(int gpu) const override {
    std::array<char, 32> id = {};
    const absl::Status status =
        Check("cudaDeviceGetPCIBusId",
              cudaDeviceGetPCIBusId(id.data(), id.size() - 1, gpu));
    return ValueIf(status, std::string(id.data()));
  }

  absl::StatusOr<int> FindGpu(const std::string& bus_id) const override {
    int gpu = 0;
    const absl::Status status =
        Check("cudaDeviceGetByPCIBusId",
              cudaDeviceGetByPCIBusId(&gpu, bus_id.c_str()));
    return ValueIf(status, gpu);
  }

  // It restores the context and not the device, as cudaSetDevice would make a
  // context on GPU 0 for a thread that never had one.
  absl::Status With(int gpu,
                    absl::FunctionRef<absl::Status()> work) const override {
    if (gpu < 0 || gpu >= count_) {
      return CannotUseGpus("there is no GPU ", gpu, " among the ", count_,
                           " that this process can see");
    }
    CUcontext previous = nullptr;
    cuCtxGetCurrent(&previous);
    absl::Status status = Check("cudaSetDevice", cudaSetDevice(gpu));
    if (status.ok()) status = work();
    cuCtxSetCurrent(previous);
    return status;
  }

  absl::StatusOr<Address> Allocate(int gpu, int64_t bytes) const override {
    void* base = nullptr;
    const absl::Status status =
        Run(gpu, "cudaMalloc", cudaMalloc, &base, bytes);
    if (absl::IsResourceExhausted(status)) {
      return absl::ResourceExhaustedError(
          absl::StrCat("Out of memory: cannot allocate ", bytes,
                       " bytes on GPU ", gpu, "."));
    }
    return ValueIf(status, AddressOf(base));
  }

  void Free(int gpu, Address base) const override {
    Run(gpu, "cudaFree", cudaFree, PointerTo(base)).IgnoreError();
  }

  absl::StatusOr<std::byte*> AllocatePinned(int gpu,
                                            int64_t bytes) const override {
    void* base = nullptr;
    const absl::Status status = Run(gpu, "cudaHostAlloc", cudaHostAlloc, &base,
                                    bytes, cudaHostAllocPortable);
    return ValueIf(status, static_cast<std::byte*>(base));
  }

  absl::StatusOr<int> GpuOf(int gpu, Address address) const override {
    // Version 13 writes more of it than the headers of 12 know.
    std::array<cudaPointerAttributes, 8> room = {};
    cudaPointerAttributes& found = room.front();
    const absl::Status status =
        Run(gpu, "cudaPointerGetAttributes", cudaPointerGetAttributes, &found,
            PointerTo(address));
    return ValueIf(status, found.type == cudaMemoryTypeDevice    ? found.device
                           : found.type == cudaMemoryTypeManaged ? kAnywhere
                                                                 : kHost);
  }

  absl::StatusOr<std::string> ExportMemory(int gpu,
                                           Address base) const override {
    cudaIpcMemHandle_t handle = {};
    const absl::Status status =
        Run(gpu, "cudaIpcGetMemHandle", cudaIpcGetMemHandle, &handle,
            PointerTo(base));
    return ValueIf(status, BytesOfHandle(handle));
  }

  absl::StatusOr<Address> OpenMemory(int gpu,
                                     absl::string_view handle) const override {
    MUSTER_ASSIGN_OR_RETURN(const auto parsed,
                            HandleFrom<cudaIpcMemHandle_t>(handle));
    void* base = nullptr;
    const absl::Status status =
        Run(gpu, "cudaIpcOpenMemHandle", cudaIpcOpenMemHandle, &base, parsed,
            cudaIpcMemLazyEnablePeerAccess);
    return ValueIf(status, AddressOf(base));
  }

  // Unlike cudaFree, closing is not documented to wait for work on the memory.
  void CloseMemory(int gpu, Address base) const override {
    Run(gpu, "cudaDeviceSynchronize", cudaDeviceSynchronize).IgnoreError();
    Run(gpu, "cudaIpcCloseMemHandle", cudaIpcCloseMemHandle, PointerTo(base))
        .IgnoreError();
  }

  absl::StatusOr<Gpu> CreateStream(int gpu) const override {
    cudaStream_t stream = nullptr;
    const absl::Status status =
        Run(gpu, "cudaStreamCreateWithFlags", cudaStreamCreateWithFlags,
            &stream, cudaStreamNonBlocking);
    return ValueIf(status, Gpu{gpu, stream});
  }

  absl::StatusOr<Gpu> CopyStream(int gpu) const override {
    const MutexLock lock(mutex_);
    if (copy_streams_.contains(gpu)) return copy_streams_[gpu];
    absl::StatusOr<Gpu> stream = CreateStream(gpu);
    if (stream.ok()) copy_streams_[gpu] = *stream;
    return stream;
  }

  absl::Status Copy(const GpuCopy& copy, Gpu on) const override {
    constexpr int64_t kMostPitch = std::numeric_limits<int32_t>::max();
    const auto& [from, to, run, count, from_stride, to_stride] = copy;
    if (count > 1 && from_stride <= kMostPitch && to_stride <= kMostPitch) {
      return Run(on.index, "cudaMemcpy2DAsync", cudaMemcpy2DAsync,
                 PointerTo(to), to_stride, PointerTo(from), from_stride, run,
                 count, cudaMemcpyDefault, on.stream);
    }
    absl::Status status;
    for (int64_t i = 0; i < count && status.ok(); ++i) {
      status =
          Run(on.index, "cudaMemcpyAsync", cudaMemcpyAsync,
              PointerTo(to + i * to_stride), PointerTo(from + i * from_stride),
              run, cudaMemcpyDefault, on.stream);
    }
    return status;
  }

  absl::Status Zero(Address address, int64_t bytes, Gpu on) const override {
    return Run(on.index, "cudaMemsetAsync", cudaMemsetAsync, PointerTo(address),
               0, bytes, on.stream);
  }

  bool IsCapturing(Gpu stream) const override {
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    cudaError_t result = cudaSuccess;
    With(stream.index, [&] {
      result = cudaStreamIsCapturing(stream.stream, &capture);
      return Check("cudaStreamIsCapturing", result);
    }).IgnoreError();  // Whatever uses the stream next will report it.
    return capture != cudaStreamCaptureStatusNone ||
           result == cudaErrorStreamCaptureImplicit;
  }

  absl::StatusOr<bool> IsIdle(Gpu stream) const override {
    return Query(stream.index, "cudaStreamQuery", cudaStreamQuery,
                 stream.stream);
  }

  absl::Status Synchronize(Gpu stream) const override {
    return Run(stream.index, "cudaStreamSynchronize", cudaStreamSynchronize,
               stream.stream);
  }

  absl::StatusOr<Event> CreateEvent(int gpu) const override {
    Event event = nullptr;
    const absl::Status status =
        Run(gpu, "cudaEventCreateWithFlags", cudaEventCreateWithFlags, &event,
            cudaEventInterprocess | cudaEventDisableTiming);
    return ValueIf(status, event);
  }

  absl::StatusOr<std::string> ExportEvent(int gpu, Event event) const override {
    cudaIpcEventHandle_t handle = {};
    const absl::Status status = Run(gpu, "cudaIpcGetEventHandle",
                                    cudaIpcGetEventHandle, &handle, event);
    return ValueIf(status, BytesOfHandle(handle));
  }

  absl::StatusOr<Event> OpenEvent(int gpu,
                                  absl::string_view handle) const override {
    MUSTER_ASSIGN_OR_RETURN(const auto parsed,
                            HandleFrom<cudaIpcEventHandle_t>(handle));
    Event event = nullptr;
    const absl::Status status = Run(gpu, "cudaIpcOpenEventHandle",
                                    cudaIpcOpenEventHandle, &event, parsed);
    return ValueIf(status, event);
  }

  void DestroyEvent(int gpu, Event event) const override {
    Run(gpu, "cudaEventDestroy", cudaEventDestroy, event).IgnoreError();
  }

  absl::Status Record(Event event, Gpu on) const override {
    return Run(on.index, "cudaEventRecord", cudaEventRecord, event, on.stream);
  }

  absl::StatusOr<bool> HasFired(int gpu, Event event) const override {
    return Query(gpu, "cudaEventQuery", cudaEventQuery, event);
  }

 private:
  absl::Status Check(const char* name, cudaError_t result) const {
    if (result == cudaSuccess) return absl::OkStatus();
    cudaGetLastError();  // Or the program would take it for its own.
    return {result == cudaErrorMemoryAllocation
                ? absl::StatusCode::kResourceExhausted
                : absl::StatusCode::kInternal,
            absl::StrCat(name, " failed: ", cudaGetErrorString(result))};
  }

  template <typename Function, typename... Arguments>
  absl::Status Run(int gpu, const char* name, Function function,
                   Arguments... arguments) const {
    return With(gpu, [&] { return Check(name, function(arguments...)); });
  }

  template <typename Function, typename Subject>
  absl::StatusOr<bool> Query(int gpu, const char* name, Function function,
                             Subject subject) const {
    cudaError_t result = cudaSuccess;
    const absl::Status status = With(gpu, [&] {
      result = function(subject);
      return result == cudaErrorNotReady ? absl::OkStatus()
                                         : Check(name, result);
    });
    return ValueIf(status, result == cudaSuccess);
  }

  int count_ = 0;
  mutable Mutex mutex_;
  mutable std::map<int, Gpu> copy_streams_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

absl::StatusOr<const Cuda*> LoadCuda() {
  // Never destroyed, as tensors may outlive main.
  static auto* const runtime = new CudaRuntime();
  static const auto* const status = new absl::Status(runtime->Initialize());
  return ValueIf<const Cuda*>(*status, runtime);
}

}  // namespace muster::collectives
