// Names the current device of this thread, for as long as it lasts.
//
//   const muster::DeviceScope scope("cpu:1");
//   variable.Read();  // The copy on that device.
//
// A name may be partial. Scopes nest, and an inner one takes the parts that it
// lacks from those around it. Strategy::Run opens one for each replica's
// device. A name that makes no sense is an error where the device is used.

#pragma once

#include <string>

#include "absl/strings/string_view.h"

namespace muster {

namespace client {
class ReplicaThreads;
}  // namespace client

class [[nodiscard]] DeviceScope {
 public:
  explicit DeviceScope(absl::string_view device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

 private:
  friend class client::ReplicaThreads;

  // Null outside all scopes.
  static const DeviceScope* Innermost();

  const std::string device_;
  const DeviceScope* const outer_;
};

}  // namespace muster
