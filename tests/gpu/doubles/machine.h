// The machine behind the doubles of the CUDA runtime, the driver and NCCL: four
// GPUs that every process sees. All three are one library. Thread-safe.
//
// They do what the real ones are documented to, and end the process on what
// those leave undefined.

#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace muster::doubles {

[[noreturn]] void Violation(const std::string& what);

// Whether the test has turned the switch on, for all processes or for this one.
// A switch is a file in the folder that MUSTER_DOUBLES_SWITCHES names.
bool IsOn(const std::string& name);
void TurnOn(const std::string& name);

// GPUs are numbered as on the machine here, whatever CUDA_VISIBLE_DEVICES says.
int CurrentGpu();
// Its number in this process, or -1.
int OrdinalOf(int gpu);

// Memory that another process can map by its handle.
class SharedFile {
 public:
  struct Handle {
    int pid = 0;
    int fd = 0;
    uint64_t inode = 0;
  };

  static std::shared_ptr<SharedFile> Create(size_t size);
  // Null if its maker has let go of it.
  static std::shared_ptr<SharedFile> Open(const Handle& handle);

  explicit SharedFile(int fd);
  SharedFile(const SharedFile&) = delete;
  SharedFile& operator=(const SharedFile&) = delete;
  ~SharedFile();

  char* data() const { return data_; }
  size_t size() const { return size_; }
  const Handle& handle() const { return handle_; }

 private:
  Handle handle_;
  size_t size_ = 0;
  char* data_ = nullptr;
};

// memory.cc. Where a stream's work finds the range, which must be on a GPU if
// `on_gpu`. Host code that reads a GPU's addresses gets SIGSEGV.
char* Access(const void* address, size_t size, bool on_gpu);
// False if the range starts on a GPU and leaves its allocation.
bool Fits(const void* address, size_t size);
// While it is held, no other process may touch the range.
std::shared_ptr<void> PendWrite(const void* address, size_t size);

// streams.cc. Work runs on the stream's own thread, and never at once.
void Enqueue(cudaStream_t stream, std::function<void()> work);
int GpuOf(cudaStream_t stream);
// For a call that waits for all this process's work on the GPU.
void SynchronizeGpu(const char* caller, int gpu);
// While it is held, NCCL has work for the stream that may never end.
std::shared_ptr<void> PendKernel(cudaStream_t stream);

}  // namespace muster::doubles
