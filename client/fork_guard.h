// Keeps a forked child out of its parent's sessions. Thread-safe.
//
// A daemon learns of a replica's death from its socket closing, which a child's
// copy would put off. So a child closes those at once. It has none of the
// parent's threads and may have inherited their locks, so it must never touch a
// session either, not even to destroy it.

#ifndef MUSTER_CLIENT_FORK_GUARD_H_
#define MUSTER_CLIENT_FORK_GUARD_H_

#include <cstdint>
#include <string>

#include "proto/unique_fd.h"

namespace muster::client {

// A number that is different in a forked child.
uint64_t ForkGeneration();

// A connection to a Unix socket that no child inherits.
class PrivateSocket {
 public:
  // As proto::ConnectTo.
  explicit PrivateSocket(const std::string& name);
  PrivateSocket(const PrivateSocket&) = delete;
  PrivateSocket& operator=(const PrivateSocket&) = delete;
  ~PrivateSocket();

  // -1 if connecting failed.
  int fd() const { return fd_.get(); }

 private:
  proto::UniqueFd fd_;
};

}  // namespace muster::client

#endif  // MUSTER_CLIENT_FORK_GUARD_H_
