// The TCP connections that the daemon has handed to gRPC, which tells of a
// call's connection only the caller's address. Thread-safe.

#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/base/mutex.h"

namespace muster::server {

struct TcpConnection {
  // gRPC owns it, and may have closed it. The number may then be another's.
  int socket = -1;
  ino_t inode = 0;
  // Why the user who made it is refused, if so.
  absl::Status verdict;
};

class TcpConnections {
 public:
  // Returns false if the socket must be closed instead.
  bool Add(int socket, const absl::Status& verdict);

  // By gRPC's name for the peer.
  std::optional<TcpConnection> Find(absl::string_view peer) const;

  // Forgets those that were closed a while ago.
  void Tick(absl::Time now);

 private:
  struct Entry {
    TcpConnection connection;
    bool closed = false;
  };

  mutable Mutex mutex_;
  std::map<std::string, Entry> entries_
      ABSL_GUARDED_BY(mutex_);  // By the caller's host and port.
  absl::Time next_sweep_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace muster::server
