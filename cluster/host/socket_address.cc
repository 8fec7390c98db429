#include "cluster/host/socket_address.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "absl/strings/strip.h"

namespace muster::cluster {

SocketAddresses LookUpTcp(const Address& address, int flags, int* error) {
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV | flags,
                          .ai_socktype = SOCK_STREAM};
  addrinfo* first = nullptr;
  const int code =
      getaddrinfo(address.host.c_str(), std::to_string(address.port).c_str(),
                  &hints, &first);
  if (error != nullptr) *error = code;
  return {first, freeaddrinfo};
}

std::optional<Address> ToAddress(const sockaddr* address, socklen_t size) {
  std::array<char, NI_MAXHOST> host = {};
  if (address->sa_family == AF_UNIX ||
      getnameinfo(address, size, host.data(), host.size(), nullptr, 0,
                  NI_NUMERICHOST) != 0) {
    return std::nullopt;
  }
  // Both families have the port in the same place.
  const auto* ipv4 = reinterpret_cast<const sockaddr_in*>(address);
  return Address{std::string(absl::StripPrefix(host.data(), "::ffff:")),
                 ntohs(ipv4->sin_port)};
}

std::optional<Address> RemoteAddressOf(int socket) {
  sockaddr_storage storage = {};
  auto* remote = reinterpret_cast<sockaddr*>(&storage);
  socklen_t size = sizeof(storage);
  if (getpeername(socket, remote, &size) != 0) return std::nullopt;
  return ToAddress(remote, size);
}

}  // namespace muster::cluster
