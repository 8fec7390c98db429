#include "server/transport/tcp_sockets.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstring>
#include <set>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/host/socket_address.h"

namespace muster::server {
namespace {

// Invalid, with errno set, if it fails. Connections inherit the options.
proto::UniqueFd OpenListener(const addrinfo& address, int timeout_ms) {
  proto::UniqueFd fd(
      socket(address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (!fd.valid()) return {};
  const auto set = [&fd](int level, int option, int value) {
    setsockopt(fd.get(), level, option, &value, sizeof(value));
  };
  set(SOL_SOCKET, SO_REUSEADDR, 1);
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(IPPROTO_TCP, TCP_USER_TIMEOUT, timeout_ms);
  if (address.ai_family == AF_INET6) set(IPPROTO_IPV6, IPV6_V6ONLY, 0);
  if (bind(fd.get(), address.ai_addr, address.ai_addrlen) != 0 ||
      listen(fd.get(), SOMAXCONN) != 0) {
    return {};
  }
  return fd;
}

}  // namespace

absl::StatusOr<std::vector<proto::UniqueFd>> ListenOnTcp(
    const cluster::Address& address, int timeout_ms) {
  const auto because = [&address](absl::string_view why) {
    return absl::StrCat("Cannot listen on ", address.ToString(), ": ", why,
                        ".");
  };
  const char* host = address.host.c_str();
  if (address.IsWildcard()) {
    const proto::UniqueFd ipv6(socket(AF_INET6, SOCK_STREAM | SOCK_CLOEXEC, 0));
    host = ipv6.valid() ? "::" : "0.0.0.0";
  }
  int error = 0;
  const cluster::SocketAddresses found =
      cluster::LookUpTcp({host, address.port}, /*flags=*/0, &error);
  if (!found) return absl::UnavailableError(because(gai_strerror(error)));
  std::vector<proto::UniqueFd> sockets;
  std::set<std::string> seen;  // A hosts file may list an address twice.
  for (const addrinfo* next = found.get(); next != nullptr;
       next = next->ai_next) {
    const auto* bytes = reinterpret_cast<const char*>(next->ai_addr);
    if (!seen.emplace(bytes, next->ai_addrlen).second) continue;
    proto::UniqueFd fd = OpenListener(*next, timeout_ms);
    error = errno;
    if (fd.valid()) {
      sockets.push_back(std::move(fd));
    } else if (error == EADDRINUSE) {
      return absl::AlreadyExistsError(because("the port is already in use"));
    }
  }
  if (!sockets.empty()) return sockets;
  return absl::UnavailableError(because(std::strerror(error)));
}

}  // namespace muster::server
