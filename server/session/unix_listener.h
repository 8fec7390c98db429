// The daemon's Unix socket. It admits the users on a SocketAcl, and sorts
// their connections into gRPC and shared-memory channels by the first byte.
// Anyone else is sent the reason, as text, and hung up on.
//
// gRPC cannot listen here itself: it passes no descriptors, and would take the
// path from under a live daemon. Only the event loop's thread may call it.

#pragma once

#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "cluster/security/socket_acl.h"
#include "proto/shm/local_channel.h"
#include "proto/shm/unique_fd.h"
#include "server/loop/accept_loop.h"
#include "server/loop/event_loop.h"

namespace muster::server {

// A bound socket, whose path (if it has one) is removed with it.
class UnixSocket {
 public:
  // `name` is a path, or "@" and an abstract name. Takes over a path that a
  // dead daemon left behind, and refuses one that is in use. With
  // `open_to_all`, the path's permissions keep nobody out.
  static absl::StatusOr<std::unique_ptr<UnixSocket>> Bind(std::string name,
                                                          bool open_to_all);

  UnixSocket(std::string name, proto::UniqueFd fd);
  ~UnixSocket();

  const std::string& name() const { return name_; }
  int fd() const { return fd_.get(); }

 private:
  const std::string name_;
  const proto::UniqueFd fd_;
};

class UnixListener {
 public:
  struct Handlers {
    std::function<void(proto::UniqueFd)> grpc;
    // May be empty. The mapping is all of proto::kChannelBytes.
    std::function<void(proto::UniqueFd, std::shared_ptr<const proto::Mapping>)>
        channel;
  };

  // `socket` and `acl` must outlive it.
  UnixListener(EventLoop& loop, const UnixSocket& socket,
               const cluster::SocketAcl& acl, uint64_t incarnation,
               Handlers handlers);
  UnixListener(const UnixListener&) = delete;
  UnixListener& operator=(const UnixListener&) = delete;
  ~UnixListener();

  // Accepts what there was no descriptor for when it came.
  void Tick() { accept_loop_.Tick(); }

 private:
  void OnConnection(proto::UniqueFd connection);
  void Sort(int fd);
  proto::UniqueFd Take(int fd);

  EventLoop& loop_;
  const cluster::SocketAcl& acl_;
  const uint64_t incarnation_;
  const Handlers handlers_;
  std::deque<proto::UniqueFd> silent_;  // Accepted, and yet to say anything.
  absl::Status last_refusal_;
  AcceptLoop accept_loop_;
};

}  // namespace muster::server
