// A worker's devices. Each has a slot: the CPUs come first, and then the GPUs
// in rising order. A plain value.

#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster::cluster {

inline constexpr int kMaxDevicesPerWorker = 256;

struct Devices {
  // Takes a number of CPUs, such as "4", or names, such as "cpu:0,gpu:1".
  static absl::StatusOr<Devices> Parse(absl::string_view text);

  Devices(int cpu_count = 0,  // NOLINT(*-explicit-constructor)
          std::vector<int> gpu_indices = {})
      : cpus(cpu_count), gpus(std::move(gpu_indices)) {}

  absl::Status Validate() const;

  int size() const { return cpus + static_cast<int>(gpus.size()); }

  // The index of the GPU in `slot`, or nothing for a CPU.
  std::optional<int> GpuAt(int slot) const {
    return slot < cpus ? std::nullopt : std::optional(gpus[slot - cpus]);
  }

  // "cpu:1" or "gpu:0".
  std::string NameOf(int slot) const;

  // As Parse takes it.
  std::string ToString() const;

  bool operator==(const Devices&) const = default;

  int cpus;
  // As CUDA numbers them for the daemon, and so within CUDA_VISIBLE_DEVICES.
  std::vector<int> gpus;
};

}  // namespace muster::cluster
