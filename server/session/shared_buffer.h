// A client's memory from Group::Empty, which the daemon uses in place.
//
// Frames borrow straight from it, and gRPC cannot be made to give them back. If
// a call ended while one was on its way, the client could overwrite those bytes
// and a peer would take the new ones for the call's. Recall prevents that.
//
// Only the event loop's thread may call it. A loan may end on any thread.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "collectives/base/bytes.h"
#include "proto/shm/local_channel.h"
#include "proto/shm/unique_fd.h"

namespace muster::server {

class SharedBuffer {
 public:
  // It closes the descriptor, as a daemon may have far fewer than buffers.
  static absl::StatusOr<std::shared_ptr<SharedBuffer>> Map(proto::UniqueFd fd);
  explicit SharedBuffer(std::shared_ptr<const proto::Mapping> mapping);

  // Valid until the next Recall.
  std::byte* data() const { return mapping_->data(); }
  int64_t size() const { return mapping_->size(); }

  // A range whose owner holds `lease`, so that its end can be watched for.
  collectives::Buffer Lend(int64_t offset, int64_t size,
                           std::shared_ptr<const void> lease);

  // Leaves every loan with a private copy of its bytes, at the same address.
  void Recall();

 private:
  struct Loan {
    std::shared_ptr<const proto::Mapping> mapping;
    std::shared_ptr<const void> lease;
    int64_t offset = 0;
    int64_t size = 0;
  };

  std::shared_ptr<const proto::Mapping> mapping_;
  std::vector<std::weak_ptr<const Loan>> loans_;
};

}  // namespace muster::server
