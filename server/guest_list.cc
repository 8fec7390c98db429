#include "server/guest_list.h"

#include <grp.h>
#include <pwd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "cluster/diagnostic.h"

namespace muster::server {
namespace {

std::vector<gid_t> SupplementaryGroupsOf(int connection) {
  socklen_t size = 0;
  getsockopt(connection, SOL_SOCKET, SO_PEERGROUPS, nullptr, &size);
  std::vector<gid_t> groups(size / sizeof(gid_t));
  if (getsockopt(connection, SOL_SOCKET, SO_PEERGROUPS, groups.data(), &size) !=
      0) {
    groups.clear();
  }
  return groups;
}

}  // namespace

absl::StatusOr<GuestList> GuestList::Parse(
    const std::vector<std::string>& names) {
  GuestList list;
  for (const std::string& entry : names) {
    const bool is_group = entry.starts_with('@');
    const std::string name = entry.substr(is_group ? 1 : 0);
    if (entry == "*") {
      list.anyone_ = true;
    } else if (uid_t number = 0; absl::SimpleAtoi(name, &number)) {
      (is_group ? list.groups_ : list.users_).insert(number);
    } else if (const group* team =
                   is_group ? getgrnam(name.c_str()) : nullptr) {
      list.groups_.insert(team->gr_gid);
    } else if (const passwd* user =
                   is_group ? nullptr : getpwnam(name.c_str())) {
      list.users_.insert(user->pw_uid);
    } else {
      return absl::InvalidArgumentError(absl::StrCat(
          "The socket's users include ", cluster::Quoted(entry),
          ", but this host has no such ", is_group ? "group." : "user."));
    }
  }
  return list;
}

absl::Status GuestList::Admit(int connection) const {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return absl::ErrnoToStatus(errno, "The daemon cannot tell who is calling");
  }
  if (anyone_ || peer.uid == geteuid() || peer.uid == 0 ||
      users_.contains(peer.uid)) {
    return absl::OkStatus();
  }
  std::vector<gid_t> groups = SupplementaryGroupsOf(connection);
  groups.push_back(peer.gid);
  if (std::any_of(groups.begin(), groups.end(),
                  [this](gid_t id) { return groups_.contains(id); })) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      absl::StrCat("The daemon runs as user ", geteuid(),
                   ", and its Unix socket does not admit user ", peer.uid,
                   ". Its --socket-users can add one."));
}

}  // namespace muster::server
