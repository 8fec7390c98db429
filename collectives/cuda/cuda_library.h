// The part of the CUDA runtime that muster uses. It is loaded at run time, so
// that one build serves machines with and without it, and only
// cuda_library.cc needs the toolkit's headers.
//
// Thread-safe. Every method leaves the thread's current device as it found it.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "muster/tensor.h"

struct CUevent_st;  // NOLINT(readability-identifier-naming): CUDA's name.

namespace muster::collectives {

// In CUDA's unified address space. As a number, it cannot be read by mistake.
using Address = uintptr_t;

inline Address AddressOf(const void* data) {
  return reinterpret_cast<Address>(data);
}
inline std::byte* PointerTo(Address address) {
  return reinterpret_cast<std::byte*>(address);
}

// `count` runs of `run` bytes. With several, neither stride is less than `run`.
struct GpuCopy {
  Address from = 0;
  Address to = 0;
  int64_t run = 0;
  int64_t count = 1;
  int64_t from_stride = 0;
  int64_t to_stride = 0;
};

class Cuda {
 public:
  using Event = CUevent_st*;

  static constexpr int kHost = -1;
  static constexpr int kAnywhere = -2;  // Managed memory.

  virtual int count() const = 0;
  virtual absl::StatusOr<std::string> BusIdOf(int gpu) const = 0;
  virtual absl::StatusOr<int> FindGpu(const std::string& bus_id) const = 0;
  // Runs `work` with `gpu` as the thread's current device.
  virtual absl::Status With(int gpu,
                            absl::FunctionRef<absl::Status()> work) const = 0;

  // Free and CloseMemory wait until this process has no work left on the GPU.
  virtual absl::StatusOr<Address> Allocate(int gpu, int64_t bytes) const = 0;
  virtual void Free(int gpu, Address base) const = 0;
  // It is never freed.
  virtual absl::StatusOr<std::byte*> AllocatePinned(int gpu,
                                                    int64_t bytes) const = 0;
  // The index of the GPU that holds `address`, or kHost or kAnywhere. `gpu` is
  // any that this process uses.
  virtual absl::StatusOr<int> GpuOf(int gpu, Address address) const = 0;

  // Handles are opaque bytes. Only memory from cudaMalloc has one.
  virtual absl::StatusOr<std::string> ExportMemory(int gpu,
                                                   Address base) const = 0;
  virtual absl::StatusOr<Address> OpenMemory(
      int gpu, absl::string_view handle) const = 0;
  virtual void CloseMemory(int gpu, Address base) const = 0;

  // Neither kind waits for the default stream, and both last for good. The
  // copy stream is the process's own for copies that it waits for at once, so
  // nothing on it is ever held up.
  virtual absl::StatusOr<Gpu> CreateStream(int gpu) const = 0;
  virtual absl::StatusOr<Gpu> CopyStream(int gpu) const = 0;
  // These two only put their work on the stream.
  virtual absl::Status Copy(const GpuCopy& copy, Gpu on) const = 0;
  virtual absl::Status Zero(Address address, int64_t bytes, Gpu on) const = 0;
  // Whether work on it would go into a graph, or is forbidden during a capture.
  virtual bool IsCapturing(Gpu stream) const = 0;
  virtual absl::StatusOr<bool> IsIdle(Gpu stream) const = 0;
  virtual absl::Status Synchronize(Gpu stream) const = 0;

  virtual absl::StatusOr<Event> CreateEvent(int gpu) const = 0;
  virtual absl::StatusOr<std::string> ExportEvent(int gpu,
                                                  Event event) const = 0;
  virtual absl::StatusOr<Event> OpenEvent(int gpu,
                                          absl::string_view handle) const = 0;
  virtual void DestroyEvent(int gpu, Event event) const = 0;
  virtual absl::Status Record(Event event, Gpu on) const = 0;
  virtual absl::StatusOr<bool> HasFired(int gpu, Event event) const = 0;

 protected:
  ~Cuda() = default;
};

// Loads it once and for good. FAILED_PRECONDITION says in one sentence what
// is missing: the toolkit at build time, the driver, the runtime or a GPU.
absl::StatusOr<const Cuda*> LoadCuda();

}  // namespace muster::collectives
