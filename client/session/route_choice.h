// Picks the route of a call from where its tensors are.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "client/session/call.h"
#include "client/session/gpu_memory_client.h"
#include "client/session/host_memory_client.h"

namespace muster::client {

// Ask it while the caller is making the call, and again if that has been held.
absl::Status CheckNoCapture(const CallSpec& spec);

// `gpu` is null unless the replica has one. It may replace the spec's tensors
// with copies, which the route keeps. An error is the call's refusal. Call it
// without the lock.
absl::StatusOr<std::unique_ptr<TensorRoute>> ChooseRoute(HostMemoryClient& host,
                                                         GpuMemoryClient* gpu,
                                                         CallSpec& spec,
                                                         CallTensors& tensors);

}  // namespace muster::client
