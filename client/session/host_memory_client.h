// The host memory that a session shares with its daemon, and the route of calls
// whose tensors are in any host memory.
//
// A Session owns it.

#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "absl/status/statusor.h"
#include "client/os/shared_memory.h"
#include "client/session/connection.h"
#include "client/session/tensor_route.h"

namespace muster::client {

class HostMemoryClient {
 public:
  // A range of a shared buffer.
  struct Range {
    uint64_t buffer = 0;
    std::shared_ptr<SharedMemory> mapping;
    int64_t offset = 0;
    int64_t size = 0;
  };

  explicit HostMemoryClient(Connection& connection) : connection_(connection) {}

  // As Group::Empty. It takes the lock itself.
  absl::StatusOr<Tensor> Empty(const Shape& shape, DType dtype, int64_t bytes);
  // Unshares the buffers that no tensor uses any more. It needs the lock.
  void ReleaseUnused();

 private:
  friend class HostCall;

  // Tensors own the memory.
  struct Buffer {
    uint64_t id = 0;
    std::weak_ptr<SharedMemory> mapping;
  };

  std::optional<Range> Find(const std::byte* data, int64_t size) const
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex);

  Connection& connection_;
  std::map<const std::byte*, Buffer> by_address_
      ABSL_GUARDED_BY(connection_.mutex);
  // Of the inputs in flight that went with their calls.
  int64_t eager_bytes_ ABSL_GUARDED_BY(connection_.mutex) = 0;
};

// A small input goes with the call. The daemon works in place on tensors in a
// shared buffer, and asks for the rest a segment at a time.
class HostCall : public TensorRoute {
 public:
  explicit HostCall(HostMemoryClient& client) : client_(client) {}

  absl::Status Stage(const CallTensors& /*tensors*/) override {
    return absl::OkStatus();
  }
  void Send(const CallTensors& tensors, int64_t inline_bytes,
            v1::Request& request) override;
  absl::Status AddOutputs(const v1::Outcome& outcome, uint64_t call,
                          CallTensors& tensors) override;
  absl::Status Complete(CallTensors& /*tensors*/) override {
    return absl::OkStatus();
  }
  void Release() override;

 private:
  HostMemoryClient& client_;
  int64_t eager_bytes_ = 0;
  // Where the daemon works in place.
  std::optional<HostMemoryClient::Range> input_;
  std::optional<HostMemoryClient::Range> output_;
};

}  // namespace muster::client
