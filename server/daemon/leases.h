// The daemon's end of proto/shm/lease.h: the processes that it runs for. It
// needs no event loop, so it can also tell them why none started. One thread
// calls it.

#pragma once

#include <sys/types.h>
#include <unistd.h>

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "proto/shm/lease.h"
#include "proto/shm/unique_fd.h"

namespace muster::server {

class Leases {
 public:
  // `listener` does not block, and its first lease is waiting already.
  explicit Leases(proto::UniqueFd listener) : listener_(std::move(listener)) {}

  // Tells all holders, and those to come.
  void Announce(proto::LeaseNews kind, absl::string_view text);

  // Takes in new leases and drops those that have ended. Returns false, for
  // good, once none is left. Whoever comes after that waits for this daemon to
  // exit, and then starts another. If others outlast the process that started
  // the daemon, it lets go of that one's stderr.
  bool Renew();

 private:
  void Accept();
  void LeaveStarter();
  void Tell(const proto::UniqueFd& lease) const;

  const proto::UniqueFd listener_;
  std::vector<proto::UniqueFd> leases_;
  // The process whose stderr the daemon has, or 0 once it has let go of that.
  pid_t starter_ = getppid();
  std::string news_;
  bool expired_ = false;
};

}  // namespace muster::server
