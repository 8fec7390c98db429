// How those who start a daemon keep hold of it: when it is to stop, and what
// they hear of its start. One thread calls it.

#pragma once

#include <sys/types.h>

#include <optional>

#include "absl/strings/string_view.h"
#include "proto/shm/unique_fd.h"
#include "server/daemon/leases.h"

namespace muster::server {

class Lifetime {
 public:
  struct Flags {
    // If not 0, the daemon stops once this is no longer its parent.
    pid_t parent = 0;
    // Gets a byte once the daemon takes replicas.
    int ready_fd = -1;
    // The socket of proto/shm/lease.h. The daemon stops once its leases have
    // ended, and for no signal.
    int lease_fd = -1;
  };

  explicit Lifetime(const Flags& flags);

  // Returns a descriptor that becomes readable when a signal has come for Hold
  // to see. It must be called before the process has other threads.
  int CatchSignals();
  // Whether the daemon is to go on. Call it about every 50 ms.
  bool Hold();
  // Whether it runs for the processes of a job.
  bool leased() const { return leases_.has_value(); }
  // Whether the processes that it ran for have all gone, or are going.
  bool outlived() const { return outlived_; }

  void OnWaiting(absl::string_view why);
  void OnReady(absl::string_view socket);
  void OnFailed(absl::string_view why);

 private:
  const pid_t parent_;
  proto::UniqueFd ready_;
  std::optional<Leases> leases_;
  proto::UniqueFd signals_;
  bool outlived_ = false;
};

}  // namespace muster::server
