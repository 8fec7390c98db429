// TCP addresses, as cluster files and flags spell them.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"

namespace muster::cluster {

struct Address {
  static constexpr int kMaxPort = 65535;

  // A name in lower case, or an IP address without brackets.
  std::string host;
  int port = 0;

  // Takes "host:port", "[::1]:port" and either after "grpc://".
  static absl::StatusOr<Address> Parse(absl::string_view text);

  // "host:port" or "[::1]:port".
  std::string ToString() const;

  // How gRPC names it. No host is mistaken for a scheme, and an IP address or
  // "localhost" needs no name server.
  std::string ToGrpcTarget() const;

  // The host, but 127.0.0.1 for "localhost". A daemon there does not listen on
  // ::1, where any other user may.
  std::string HostToLookUp() const;

  // Whether the host is "localhost" or a loopback IP address. No name is looked
  // up, since a host's own name often maps to 127.0.1.1 there and nowhere else.
  bool IsLoopback() const;

  // Whether the host stands for every interface.
  bool IsWildcard() const { return host == "0.0.0.0" || host == "::"; }

  bool operator==(const Address&) const = default;
};

}  // namespace muster::cluster
