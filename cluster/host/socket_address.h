// Between an Address and the form that the system's socket calls take.
// Thread-safe.

#pragma once

#include <netdb.h>

#include <memory>
#include <optional>

#include "cluster/spec/address.h"

namespace muster::cluster {

using SocketAddresses = std::unique_ptr<addrinfo, void (*)(addrinfo*)>;

// It may wait for a name server. Null if the host does not resolve, and then
// `error` says why. That and `flags` are getaddrinfo's.
SocketAddresses LookUpTcp(const Address& address, int flags = 0,
                          int* error = nullptr);

// An address of IPv4 has one spelling, on either kind of socket.
std::optional<Address> ToAddress(const sockaddr* address, socklen_t size);

// Nothing unless the socket is connected over IP.
std::optional<Address> RemoteAddressOf(int socket);

}  // namespace muster::cluster
