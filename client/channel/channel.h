// The way from a replica to its daemon: shared memory on the daemon's own host,
// and a gRPC stream from anywhere else.
//
// A Connection owns it. Wait is for the one thread that reads the replies,
// and runs without its lock. All else needs the lock, and never blocks.

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/channel/daemon_address.h"
#include "muster/v1/worker.pb.h"
#include "proto/shm/unique_fd.h"

namespace muster::client {

// A word in shared memory that another replica of this host is to change.
struct PeerStep {
  const std::atomic<uint32_t>* word = nullptr;
  uint32_t seen = 0;
  // Raised while this replica sleeps on it.
  std::atomic<uint32_t>* asleep = nullptr;
};

class Channel {
 public:
  virtual ~Channel() = default;

  // Takes the request's contents. Any `data` is copied, in place of its own.
  virtual void Send(v1::Request& request, absl::Span<const std::byte> data) = 0;
  // Returns whether there was a reply, or else why there will be no more, in
  // words that complete "The daemon ...".
  virtual absl::StatusOr<bool> Receive(v1::Reply& reply) = 0;
  // Returns once Receive may have something to do, or a peer has taken its
  // `step`, or after `most`.
  virtual void Wait(absl::Duration most, std::optional<PeerStep> step) = 0;

  // proto::kStagingBytes that the daemon maps too, or null if there are none.
  virtual std::byte* staging() const { return nullptr; }
  // Only with a staging area. Returns false if the socket has no room just now.
  virtual bool Share(uint64_t /*buffer*/, int /*memfd*/) { return false; }
  // The memfd of a v1::Area, unless it got lost. Only for the reading thread.
  virtual proto::UniqueFd TakeArea(uint64_t /*id*/) { return {}; }
};

// Null if no daemon of this user listens at `socket`, a path or "@" and a
// name. One of another incarnation than a non-zero one given closes the
// channel.
std::unique_ptr<Channel> OpenLocalChannel(const std::string& socket,
                                          uint64_t incarnation);
// Null if the daemon cannot be reached.
std::unique_ptr<Channel> OpenRemoteChannel(const DaemonAddress& address);

}  // namespace muster::client
