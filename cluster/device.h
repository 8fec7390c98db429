// Device names. A worker's devices are its CPU slots, numbered from zero.

#ifndef MUSTER_CLUSTER_DEVICE_H_
#define MUSTER_CLUSTER_DEVICE_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cluster/spec.h"

namespace muster::cluster {

// The number of devices in "4" or "cpu:0,cpu:1". GPUs are UNIMPLEMENTED.
absl::StatusOr<int> ParseDeviceList(absl::string_view text);

// The slot that "1", "cpu:1", "CPU:1", "/device:CPU:1" or a full name stands
// for on `task`, which has `devices` of them. The error lists the choices.
absl::StatusOr<int> ParseDevice(absl::string_view text, const Task& task,
                                int devices);

// "/job:worker/replica:0/task:1/device:CPU:0".
std::string FullDeviceName(const Task& task, int device);

// "worker:1 CPU:0", for messages.
std::string ShortDeviceName(const Task& task, int device);

}  // namespace muster::cluster

#endif  // MUSTER_CLUSTER_DEVICE_H_
