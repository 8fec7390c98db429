// Asks the kernel which user owns a TCP socket of this network namespace.
// Thread-compatible.

#pragma once

#include <sys/types.h>

#include <vector>

#include "absl/status/statusor.h"
#include "cluster/spec/address.h"

namespace muster::cluster {

class TcpOwners {
 public:
  // Takes a descriptor, so that no question needs one.
  TcpOwners();
  TcpOwners(const TcpOwners&) = delete;
  TcpOwners& operator=(const TcpOwners&) = delete;
  ~TcpOwners();

  // Of the other end of an accepted connection. CANCELLED if that end has been
  // closed, and NOT_FOUND if it is in another namespace.
  absl::StatusOr<uid_t> OfCaller(int connection) const;

  // Of each socket that could take a connection to `address`, which is this
  // host's.
  absl::StatusOr<std::vector<uid_t>> OfListeners(const Address& address) const;

 private:
  const int netlink_;
  const int error_;  // Why that is invalid, if it is.
};

}  // namespace muster::cluster
