#include "cluster/security/tcp_owners.h"

#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "absl/status/status.h"
#include "cluster/host/socket_address.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

constexpr char kCannotAsk[] = "the kernel's sock_diag does not answer";
constexpr char kNoSocket[] = "the kernel knows of no such socket";

union Endpoint {
  sockaddr_in6 v6;
  sockaddr_in v4;
  sockaddr any;
};

// The socket that a packet from `remote` to `local` would reach: a connected
// one if there is one, and otherwise a listener.
absl::StatusOr<inet_diag_msg> FindSocket(int netlink, const Endpoint& local,
                                         const Endpoint& remote) {
  struct {
    nlmsghdr header;
    inet_diag_req_v2 body;
  } question = {};
  question.header.nlmsg_len = sizeof(question);
  question.header.nlmsg_type = SOCK_DIAG_BY_FAMILY;
  question.header.nlmsg_flags = NLM_F_REQUEST;
  question.body.sdiag_family = local.any.sa_family;
  question.body.sdiag_protocol = IPPROTO_TCP;
  inet_diag_sockid& id = question.body.id;
  id.idiag_cookie[0] = id.idiag_cookie[1] = INET_DIAG_NOCOOKIE;
  // A socket that is bound to the loopback interface is found only there.
  id.idiag_if = 1;
  id.idiag_sport = local.v4.sin_port;
  id.idiag_dport = remote.v4.sin_port;
  if (local.any.sa_family == AF_INET) {
    id.idiag_src[0] = local.v4.sin_addr.s_addr;
    id.idiag_dst[0] = remote.v4.sin_addr.s_addr;
  } else {
    std::memcpy(id.idiag_src, &local.v6.sin6_addr, sizeof(in6_addr));
    std::memcpy(id.idiag_dst, &remote.v6.sin6_addr, sizeof(in6_addr));
  }

  struct {
    nlmsghdr header;
    union {
      inet_diag_msg socket;
      nlmsgerr failure;
    };
  } answer = {};
  // The kernel has answered by the time that send returns.
  if (send(netlink, &question, sizeof(question), 0) < 0 ||
      recv(netlink, &answer, sizeof(answer), MSG_DONTWAIT) < 0) {
    return absl::ErrnoToStatus(errno, kCannotAsk);
  }
  if (answer.header.nlmsg_type == SOCK_DIAG_BY_FAMILY) return answer.socket;
  return answer.failure.error == -ENOENT
             ? absl::NotFoundError(kNoSocket)
             : absl::ErrnoToStatus(-answer.failure.error, kCannotAsk);
}

}  // namespace

TcpOwners::TcpOwners()
    : netlink_(
          socket(AF_NETLINK, SOCK_DGRAM | SOCK_CLOEXEC, NETLINK_SOCK_DIAG)),
      error_(errno) {}

TcpOwners::~TcpOwners() {
  if (netlink_ >= 0) close(netlink_);
}

absl::StatusOr<uid_t> TcpOwners::OfCaller(int connection) const {
  if (netlink_ < 0) return absl::ErrnoToStatus(error_, kCannotAsk);
  Endpoint own = {};
  Endpoint caller = {};
  socklen_t size = sizeof(Endpoint);
  const absl::Status closed = absl::CancelledError("the caller has gone");
  if (getsockname(connection, &own.any, &size) != 0 ||
      getpeername(connection, &caller.any, &size) != 0) {
    return closed;
  }
  MUSTER_ASSIGN_OR_RETURN(
      const inet_diag_msg found,
      FindSocket(netlink_, /*local=*/caller, /*remote=*/own));
  if (found.idiag_state == TCP_LISTEN) return absl::NotFoundError(kNoSocket);
  // What is left of a closed socket has no inode, and seems to be root's.
  if (found.idiag_inode == 0) return closed;
  return found.idiag_uid;
}

absl::StatusOr<std::vector<uid_t>> TcpOwners::OfListeners(
    const Address& address) const {
  if (netlink_ < 0) return absl::ErrnoToStatus(error_, kCannotAsk);
  const SocketAddresses list =
      LookUpTcp({address.HostToLookUp(), address.port});
  std::vector<uid_t> owners;
  for (const addrinfo* next = list.get(); next != nullptr;
       next = next->ai_next) {
    Endpoint listener = {};
    std::memcpy(&listener, next->ai_addr, next->ai_addrlen);
    // No connection comes from port 0.
    Endpoint nowhere = listener;
    nowhere.v4.sin_port = 0;
    const absl::StatusOr<inet_diag_msg> found =
        FindSocket(netlink_, listener, nowhere);
    if (found.ok()) {
      owners.push_back(found->idiag_uid);
    } else if (!absl::IsNotFound(found.status())) {
      return found.status();
    }
  }
  return owners;
}

}  // namespace muster::cluster
