#include "server/transport/tcp_activity.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include "cluster/host/process_state.h"
#include "cluster/host/socket_address.h"

namespace muster::server {

TcpActivity TcpActivity::Sample() {
  TcpActivity activity;
  for (const int fd : cluster::NumbersIn("/proc/self/fd")) {
    tcp_info info = {};
    socklen_t size = sizeof(info);
    if (getsockopt(fd, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) continue;
    // A sandbox's kernel may leave the times at zero, which would hide a stall.
    const std::optional<cluster::Address> remote = cluster::RemoteAddressOf(fd);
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
