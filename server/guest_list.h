// Who may use the daemon's Unix socket: its own user, root, and those listed. A
// plain value.

#ifndef MUSTER_SERVER_GUEST_LIST_H_
#define MUSTER_SERVER_GUEST_LIST_H_

#include <sys/types.h>

#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace muster::server {

class GuestList {
 public:
  // Each is a user or "@" and a group, by name or number, or "*" for anyone.
  // The process must not have started a thread.
  static absl::StatusOr<GuestList> Parse(const std::vector<std::string>& names);

  bool empty() const { return !anyone_ && users_.empty() && groups_.empty(); }

  // Asks the kernel who made the connection. The error is the reason to give.
  absl::Status Admit(int connection) const;

 private:
  bool anyone_ = false;
  std::set<uid_t> users_;
  std::set<gid_t> groups_;
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_GUEST_LIST_H_
