// Device names, as TensorFlow spells them.

#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

// A name in which any part may be missing. A plain value.
struct DeviceName {
  // Takes "/job:worker/replica:0/task:1/device:CPU:0" or any of its parts, and
  // "cpu:1" or "1" for the last, in either case.
  static absl::StatusOr<DeviceName> Parse(absl::string_view text);

  // This name, with the parts that it lacks taken from `outer`.
  DeviceName Within(const DeviceName& outer) const;
  // The full name, with the parts that it lacks taken from CPU:0 of `worker`.
  std::string Canonical(const Task& worker) const;

  // UNIMPLEMENTED for a TPU.
  absl::Status CheckSupported() const;

  std::optional<std::string> job;
  std::optional<int> task;
  std::optional<std::string> type;  // "CPU", "GPU" or "TPU".
  std::optional<int> index;
};

// The slot of `task` that a DeviceName stands for, or that a bare number gives.
// The error lists the choices.
absl::StatusOr<int> ParseDevice(absl::string_view text, const Task& task,
                                const Devices& devices);

// For the CPU in `slot`, or else for `gpu`:
// "/job:worker/replica:0/task:1/device:CPU:0".
std::string FullDeviceName(const Task& task, int slot,
                           std::optional<int> gpu = std::nullopt);

// "worker:1 CPU:0", for messages.
std::string ShortDeviceName(const Task& task, int slot,
                            std::optional<int> gpu = std::nullopt);

}  // namespace muster::cluster
