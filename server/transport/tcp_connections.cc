#include "server/transport/tcp_connections.h"

#include <netdb.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>
#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "server/transport/stream.h"

namespace muster::server {
namespace {

ino_t InodeOf(int socket) {
  struct stat file = {};
  return fstat(socket, &file) == 0 ? file.st_ino : 0;
}

// Nothing if the caller has reset the connection.
std::optional<std::string> CallerOf(int socket) {
  sockaddr_storage storage = {};
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host = {};
  std::array<char, NI_MAXSERV> port = {};
  if (getpeername(socket, address, &size) != 0 ||
      getnameinfo(address, size, host.data(), host.size(), port.data(),
                  port.size(), NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return std::nullopt;
  }
  return absl::StrCat(absl::StripPrefix(host.data(), "::ffff:"), ":",
                      port.data());
}

}  // namespace

bool TcpConnections::Add(int socket, const absl::Status& verdict) {
  const std::optional<std::string> caller = CallerOf(socket);
  if (!caller) return false;
  const MutexLock lock(mutex_);
  Entry& entry = entries_[*caller];
  // gRPC may still hold calls of a stranger who had this port a moment ago.
  if (verdict.ok() && !entry.connection.verdict.ok()) return false;
  entry = {{socket, InodeOf(socket), verdict}};
  return true;
}

std::optional<TcpConnection> TcpConnections::Find(
    absl::string_view peer) const {
  const std::string caller =
      absl::StrCat(HostOfPeer(peer), ":", peer.substr(peer.rfind(':') + 1));
  const MutexLock lock(mutex_);
  const auto found = entries_.find(caller);
  if (found == entries_.end()) return std::nullopt;
  return found->second.connection;
}

void TcpConnections::Tick(absl::Time now) {
  const MutexLock lock(mutex_);
  if (now < next_sweep_) return;
  next_sweep_ = now + absl::Seconds(1);
  for (auto next = entries_.begin(); next != entries_.end();) {
    auto& [connection, closed] = next->second;
    const bool was_closed =
        std::exchange(closed, InodeOf(connection.socket) != connection.inode);
    next = was_closed ? entries_.erase(next) : std::next(next);
  }
}

}  // namespace muster::server
