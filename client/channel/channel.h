// The way from a replica to its daemon: shared memory on the daemon's own host,
// and a gRPC stream from anywhere else.
//
// A Connection owns it. Wait is for the one thread that reads the replies,
// and runs without its lock. All else needs the lock, and never blocks.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "client/channel/daemon_address.h"
#include "muster/v1/worker.pb.h"

namespace muster::client {

class Channel {
 public:
  virtual ~Channel() = default;

  // Takes the request's contents. Any `data` is copied, in place of its own.
  virtual void Send(v1::Request& request, absl::Span<const std::byte> data) = 0;
  // Returns whether there was a reply, or else why there will be no more, in
  // words that complete "The daemon ...".
  virtual absl::StatusOr<bool> Receive(v1::Reply& reply) = 0;
  // Returns once Receive may have something to do, or after `most`.
  virtual void Wait(absl::Duration most) = 0;

  // proto::kStagingBytes that the daemon maps too, or null if there are none.
  virtual std::byte* staging() const { return nullptr; }
  // Only with a staging area. Returns false if the socket has no room just now.
  virtual bool Share(uint64_t /*buffer*/, int /*memfd*/) { return false; }
};

// Null if no daemon of this user listens at `socket`, a path or "@" and a
// name. One of another incarnation than a non-zero one given closes the
// channel.
std::unique_ptr<Channel> OpenLocalChannel(const std::string& socket,
                                          uint64_t incarnation);
// Null if the daemon cannot be reached.
std::unique_ptr<Channel> OpenRemoteChannel(const DaemonAddress& address);

}  // namespace muster::client
