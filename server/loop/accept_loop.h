// Accepts the connections of one listening socket. While the daemon has no
// descriptor to spare, they wait in the socket's backlog.
//
// Only the event loop's thread may call it.

#pragma once

#include <functional>

#include "proto/shm/unique_fd.h"
#include "server/loop/event_loop.h"

namespace muster::server {

class AcceptLoop {
 public:
  // `socket` does not block, and must outlive it.
  AcceptLoop(EventLoop& loop, int socket,
             std::function<void(proto::UniqueFd)> on_connection);
  AcceptLoop(const AcceptLoop&) = delete;
  AcceptLoop& operator=(const AcceptLoop&) = delete;
  ~AcceptLoop();

  // Accepts what had to wait.
  void Tick() {
    if (behind_) AcceptSome();
  }

 private:
  void AcceptSome();

  EventLoop& loop_;
  const int socket_;
  const std::function<void(proto::UniqueFd)> on_connection_;
  bool behind_ = false;
  bool complained_ = false;  // Since the backlog was last empty.
};

}  // namespace muster::server
