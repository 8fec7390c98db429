#include "server/loop/accept_loop.h"

#include <sys/socket.h>

#include <cerrno>
#include <utility>

#include "server/loop/log.h"

namespace muster::server {

AcceptLoop::AcceptLoop(EventLoop& loop, int socket,
                       std::function<void(proto::UniqueFd)> on_connection)
    : loop_(loop), socket_(socket), on_connection_(std::move(on_connection)) {
  loop_.Watch(socket_, [this] { AcceptSome(); });
}

AcceptLoop::~AcceptLoop() { loop_.Unwatch(socket_); }

void AcceptLoop::AcceptSome() {
  // A flood of connections must not hold up the heartbeats.
  constexpr int kMostAtOnce = 256;
  behind_ = true;
  for (int count = 0; count < kMostAtOnce; ++count) {
    const int connection =
        accept4(socket_, nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (connection >= 0) {
      on_connection_(proto::UniqueFd(connection));
      continue;
    }
    if (errno == EAGAIN) {
      behind_ = complained_ = false;
    } else if (errno == EMFILE && !std::exchange(complained_, true)) {
      LogError(
          "The daemon has run out of descriptors, and new connections wait "
          "until some are free. `ulimit -Hn` shows the limit.");
    }
    return;
  }
}

}  // namespace muster::server
