#include "cluster/security/socket_acl.h"

#include <grp.h>
#include <pwd.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <optional>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "cluster/spec/diagnostic.h"

namespace muster::cluster {
namespace {

// Calls getpwnam_r or one of its kind. The entry's strings are kept in `text`.
template <typename Key, typename Entry>
std::optional<Entry> FindAccount(int (*find)(Key, Entry*, char*, size_t,
                                             Entry**),
                                 Key key, std::string& text) {
  Entry entry = {};
  Entry* found = nullptr;
  do {
    text.resize(2 * text.size() + 1024);
  } while (find(key, &entry, text.data(), text.size(), &found) == ERANGE);
  return found != nullptr ? std::optional(entry) : std::nullopt;
}

std::vector<gid_t> GroupsOfUser(uid_t id) {
  std::string text;
  const std::optional<passwd> user = FindAccount(getpwuid_r, id, text);
  if (!user) return {};
  int count = 1;
  std::vector<gid_t> groups(count);
  for (bool complete = false; !complete; groups.resize(count)) {
    complete =
        getgrouplist(user->pw_name, user->pw_gid, groups.data(), &count) >= 0;
  }
  return groups;
}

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

absl::StatusOr<SocketAcl> SocketAcl::Parse(
    const std::vector<std::string>& names) {
  SocketAcl list;
  for (const std::string& entry : names) {
    const bool is_group = entry.starts_with('@');
    const std::string name = entry.substr(is_group ? 1 : 0);
    std::string text;
    if (entry == "*") {
      list.anyone_ = true;
    } else if (uid_t number = 0; absl::SimpleAtoi(name, &number)) {
      (is_group ? list.groups_ : list.users_).insert(number);
    } else if (const std::optional<group> team =
                   is_group ? FindAccount(getgrnam_r, name.c_str(), text)
                            : std::nullopt) {
      list.groups_.insert(team->gr_gid);
    } else if (const std::optional<passwd> user =
                   is_group ? std::nullopt
                            : FindAccount(getpwnam_r, name.c_str(), text)) {
      list.users_.insert(user->pw_uid);
    } else {
      return absl::InvalidArgumentError(absl::StrCat(
          "The socket's users include ", Quoted(entry),
          ", but this host has no such ", is_group ? "group." : "user."));
    }
  }
  return list;
}

absl::Status SocketAcl::Admit(int connection) const {
  ucred peer = {};
  socklen_t size = sizeof(peer);
  if (getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) {
    return absl::ErrnoToStatus(errno, "The daemon cannot tell who is calling");
  }
  if (HasUser(peer.uid) || groups_.contains(peer.gid) ||
      HasAnyOf(SupplementaryGroupsOf(connection))) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      absl::StrCat("The daemon runs as user ", geteuid(),
                   ", and its Unix socket does not admit user ", peer.uid,
                   ". Its --socket-users can add one."));
}

absl::Status SocketAcl::AdmitOwner(const absl::StatusOr<uid_t>& owner) const {
  if (!owner.ok()) {
    return absl::UnauthenticatedError(absl::StrCat(
        "The daemon cannot tell which user is calling: ",
        owner.status().message(),
        ". Give both sides a token (MUSTER_TOKEN), or the daemon --insecure."));
  }
  if (HasUserOrTheirGroup(*owner)) return absl::OkStatus();
  return absl::UnauthenticatedError(
      absl::StrCat("The daemon runs as user ", geteuid(),
                   " with neither TLS nor a token, and does not admit user ",
                   *owner, ". Its --socket-users can add one."));
}

bool SocketAcl::HasUser(uid_t user) const {
  return anyone_ || user == geteuid() || user == 0 || users_.contains(user);
}

bool SocketAcl::HasAnyOf(const std::vector<gid_t>& groups) const {
  return std::any_of(groups.begin(), groups.end(),
                     [this](gid_t id) { return groups_.contains(id); });
}

bool SocketAcl::HasUserOrTheirGroup(uid_t user) const {
  return HasUser(user) || (!groups_.empty() && HasAnyOf(GroupsOfUser(user)));
}

}  // namespace muster::cluster
