#include "server/transport/tcp_connections.h"

#include <sys/stat.h>

#include <iterator>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/host/socket_address.h"
#include "server/transport/stream.h"

namespace muster::server {
namespace {

ino_t InodeOf(int socket) {
  struct stat file = {};
  return fstat(socket, &file) == 0 ? file.st_ino : 0;
}

}  // namespace

bool TcpConnections::Add(int socket, const absl::Status& verdict) {
  const std::optional<cluster::Address> caller =
      cluster::RemoteAddressOf(socket);
  if (!caller) return false;  // It has reset the connection.
  const MutexLock lock(mutex_);
  Entry& entry = entries_[absl::StrCat(caller->host, ":", caller->port)];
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
