// When bytes last arrived on this process's TCP connections, as the kernel
// knows it. gRPC shows only whole messages, and on a slow network one of those
// can take longer than the heartbeat timeout. A plain value.

#pragma once

#include <map>
#include <optional>
#include <string>

#include "absl/time/time.h"
#include "cluster/spec/address.h"

namespace muster::server {

class TcpActivity {
 public:
  // Looks at every descriptor, so it is not for frequent use.
  static TcpActivity Sample();

  // The longest silence of a connection to `remote`, leaving out those that
  // have been silent for longer than `most`.
  std::optional<absl::Duration> LongestSilence(const cluster::Address& remote,
                                               absl::Duration most) const;

 private:
  std::multimap<std::string, absl::Duration> silences_;  // By remote address.
};

}  // namespace muster::server
