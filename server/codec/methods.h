// The streams that the event loop serves, by their gRPC names.

#pragma once

namespace muster::server {

inline constexpr char kSessionMethod[] = "/muster.v1.Worker/Session";
inline constexpr char kLinkMethod[] = "/muster.v1.Peer/Link";
inline constexpr char kRegisterMethod[] = "/muster.v1.Resolver/Register";
inline constexpr char kEnrollMethod[] = "/muster.v1.Resolver/Enroll";

}  // namespace muster::server
