// The users of this host whom a process trusts without credentials: its own,
// root, and those listed. A plain value.

#pragma once

#include <sys/types.h>

#include <set>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace muster::cluster {

class SocketAcl {
 public:
  // Each is a user or "@" and a group, by name or number, or "*" for anyone.
  static absl::StatusOr<SocketAcl> Parse(const std::vector<std::string>& names);

  bool empty() const { return !anyone_ && users_.empty() && groups_.empty(); }

  // Of a connection to a daemon's Unix socket, by the user and groups of the
  // process that made it. The error is the reason to give.
  absl::Status Admit(int connection) const;

  // Of a connection to a daemon's loopback port, with the owner that TcpOwners
  // gives. The error is UNAUTHENTICATED, with the reason to give.
  absl::Status AdmitOwner(const absl::StatusOr<uid_t>& owner) const;

  // A TCP socket has no groups, so this asks the host's list of users.
  bool HasUserOrTheirGroup(uid_t user) const;

 private:
  bool HasUser(uid_t user) const;
  bool HasAnyOf(const std::vector<gid_t>& groups) const;

  bool anyone_ = false;
  std::set<uid_t> users_;
  std::set<gid_t> groups_;
};

}  // namespace muster::cluster
