// The GPUs that the tests run on: real ones, or the doubles. Whichever the
// library path leads to is used, by this process and by its daemons.

#pragma once

#include <cuda_runtime_api.h>
#include <sys/types.h>

#include <cstdint>
#include <cstdlib>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "cluster/spec/devices.h"
#include "collectives/cuda/shared_library.h"
#include "tests/support/testbed.h"

namespace muster::test {

bool OnDoubles();

// Workers with these numbers of GPUs, each its own. On a machine with too few,
// each GPU gets a worker instead, and workers share them.
TestbedOptions WithGpus(const std::vector<int>& counts);
std::vector<int> DeviceCountsOf(const TestbedOptions& options);

// Of the groups that are open on the first worker.
struct EngineCounts {
  int64_t cpu = 0;
  int64_t nccl = 0;
  std::string why_not_nccl;
};
EngineCounts CountEngines(const Testbed& testbed);
// Whether NCCL has completed at least `calls`, or real GPUs do not allow it.
testing::AssertionResult UsedNccl(const Testbed& testbed, int64_t calls);

// What a program does with CUDA by itself.
struct ProgramCuda {
  static const ProgramCuda& Get();

  collectives::SharedLibrary runtime{"libcudart.so." +
                                     std::to_string(CUDART_VERSION / 1000)};
  MUSTER_IMPORT(runtime, cudaGetDevice);
  MUSTER_IMPORT(runtime, cudaLaunchHostFunc);
  MUSTER_IMPORT(runtime, cudaSetDevice);
  MUSTER_IMPORT(runtime, cudaStreamBeginCapture);
  MUSTER_IMPORT(runtime, cudaStreamEndCapture);
  // nccl.h brings overloads of cudaMallocAsync.
  using Allocator = cudaError_t(void**, size_t, cudaStream_t);
  Allocator* allocate_pooled = runtime.Find<Allocator>("cudaMallocAsync");
};

// A new stream, on which nothing runs until it is opened or destroyed.
class Gate {
 public:
  explicit Gate(int gpu);
  Gate(const Gate&) = delete;
  Gate& operator=(const Gate&) = delete;
  ~Gate();

  Gpu gpu() const { return gpu_; }
  // Both tensors must last until the gate has been destroyed.
  void CopyBehind(const TensorView& source, const Tensor& target) const;
  void Open();

 private:
  Gpu gpu_;
  std::optional<std::promise<void>> opened_{std::in_place};
  std::future<void> waited_;
};

// While it lasts, a switch of the doubles is on: for one process, or for all.
class Switch {
 public:
  explicit Switch(const std::string& name, pid_t pid = 0);
  Switch(const Switch&) = delete;
  Switch& operator=(const Switch&) = delete;
  ~Switch();

 private:
  std::string path_;
};

// Waits until the doubles in a process have turned this switch on.
void AwaitSwitch(const std::string& name, pid_t pid);

// While it lasts, the processes that this one starts get the variable.
class ScopedVariable {
 public:
  ScopedVariable(const char* name, const char* value) : name_(name) {
    setenv(name, value, 1);
  }
  ScopedVariable(const ScopedVariable&) = delete;
  ScopedVariable& operator=(const ScopedVariable&) = delete;
  ~ScopedVariable() { unsetenv(name_); }

 private:
  const char* name_;
};

}  // namespace muster::test
