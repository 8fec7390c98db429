#include "server/transport/tcp_activity.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <array>

#include "absl/strings/strip.h"
#include "cluster/host/process_state.h"

namespace muster::server {
namespace {

// An address of IPv4 has one spelling, on either kind of socket.
std::optional<cluster::Address> RemoteAddressOf(int fd) {
  sockaddr_in6 storage = {};
  auto* remote = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  std::array<char, NI_MAXHOST> host = {};
  if (getpeername(fd, remote, &size) != 0 ||
      getnameinfo(remote, size, host.data(), host.size(), nullptr, 0,
                  NI_NUMERICHOST) != 0) {
    return std::nullopt;
  }
  // Both families have the port in the same place.
  return cluster::Address{
      std::string(absl::StripPrefix(host.data(), "::ffff:")),
      ntohs(storage.sin6_port)};
}

}  // namespace

TcpActivity TcpActivity::Sample() {
  TcpActivity activity;
  for (const int fd : cluster::NumbersIn("/proc/self/fd")) {
    tcp_info info = {};
    socklen_t size = sizeof(info);
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) continue;
    // A sandbox's kernel may leave the times at zero, which would hide a stall.
    const std::optional<cluster::Address> remote = RemoteAddressOf(fd);
    if (remote && info.tcpi_advmss != 0) {
      activity.silences_.emplace(remote->ToString(),
                                 absl::Milliseconds(info.tcpi_last_data_recv));
    }
  }
  return activity;
}

std::optional<absl::Duration> TcpActivity::LongestSilence(
    const cluster::Address& remote, absl::Duration most) const {
  std::optional<absl::Duration> longest;
  for (auto [next, end] = silences_.equal_range(remote.ToString()); next != end;
       ++next) {
    if (next->second <= most && longest < next->second) longest = next->second;
  }
  return longest;
}

}  // namespace muster::server
