#include "server/monitoring/stack_requests.h"

#include <optional>
#include <utility>

#include "server/codec/call_codec.h"

namespace muster::server {

using collectives::Stack;

void StackRequests::Add(v1::WorkerStatus status, Done done, absl::Time now) {
  for (int device = 0; device < status.devices_size(); ++device) {
    if (status.devices(device).state() != v1::DeviceStatus::FREE)
      stacks_.AskDevice(device, now);
  }
  requests_.push_back({std::move(status), std::move(done), now});
}

void StackRequests::AddKnown(absl::Time since, absl::Time now,
                             v1::WorkerStatus& status) const {
  for (int device = 0; device < status.devices_size(); ++device) {
    if (status.devices(device).state() == v1::DeviceStatus::FREE) continue;
    if (const std::optional<Stack> stack =
            stacks_.KnownSince(device, since, now))
      Encode(*stack, *status.mutable_devices(device)->mutable_stack());
  }
}

void StackRequests::Tick(absl::Time now) {
  std::erase_if(requests_, [&](Request& request) {
    if (!Complete(request, now)) return false;
    request.done(std::move(request.status));
    return true;
  });
}

bool StackRequests::Complete(Request& request, absl::Time now) const {
  for (int device = 0; device < request.status.devices_size(); ++device) {
    v1::DeviceStatus& out = *request.status.mutable_devices(device);
    if (out.state() == v1::DeviceStatus::FREE || out.has_stack()) continue;
    const std::optional<Stack> stack =
        stacks_.FindDevice(device, request.asked, now);
    if (!stack) return false;
    Encode(*stack, *out.mutable_stack());
  }
  return true;
}

}  // namespace muster::server
