// Where Sends and Recvs wait for each other. They match at the receiver's
// worker, first in, first out per tag.
//
// PointToPoint owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "collectives/engine/call.h"
#include "collectives/engine/frame.h"

namespace muster::collectives {

class MatchQueue {
 public:
  // Each returns the oldest match, or else keeps its argument until there is
  // one. A send request that is matched is left as it was.
  Call* AddSend(SendRequest& request);
  std::optional<SendRequest> AddRecv(int rank, Call& recv);
  // Forgets a Recv that has failed while it waited.
  void RemoveRecv(int rank, const Call& recv);

  // The memory that one rank's unmatched send requests occupy.
  int64_t BytesFrom(int rank) const;

  // Local Sends, by the id of their send request, until they have an ack.
  void AwaitAck(Call& send) { sends_[send.serial] = &send; }
  Call* TakeSend(int64_t id);

 private:
  using Address = std::pair<int, int64_t>;  // A local rank, and a tag.
  struct Queue {
    std::deque<SendRequest> sends;
    std::deque<Call*> recvs;
  };

  void EraseIfEmpty(const Address& address);

  absl::flat_hash_map<Address, Queue> queues_;
  absl::flat_hash_map<int, int64_t> bytes_from_;
  absl::flat_hash_map<int64_t, Call*> sends_;
};

}  // namespace muster::collectives
