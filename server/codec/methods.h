// The streams that the event loop serves, by their gRPC names.

#ifndef MUSTER_SERVER_CODEC_METHODS_H_
#define MUSTER_SERVER_CODEC_METHODS_H_

namespace muster::server {

inline constexpr char kSessionMethod[] = "/muster.v1.Worker/Session";
inline constexpr char kLinkMethod[] = "/muster.v1.Peer/Link";
inline constexpr char kRegisterMethod[] = "/muster.v1.Resolver/Register";
inline constexpr char kEnrollMethod[] = "/muster.v1.Resolver/Enroll";

}  // namespace muster::server

#endif  // MUSTER_SERVER_CODEC_METHODS_H_
