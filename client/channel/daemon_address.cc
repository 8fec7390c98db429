#include "client/channel/daemon_address.h"

#include <grpcpp/channel.h>
#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cluster/host/process_state.h"
#include "cluster/host/socket_address.h"
#include "cluster/security/certificate.h"
#include "cluster/security/tls_probe.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "proto/shm/local_channel.h"
#include "proto/shm/ring.h"

namespace muster::client {
namespace {

constexpr int kConnectMilliseconds = 3000;

grpc::ChannelArguments Arguments() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(proto::kMaxRecordPartBytes);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  return arguments;
}

std::unique_ptr<PrivateSocket> ConnectTcp(const addrinfo& address) {
  auto connection = std::make_unique<PrivateSocket>([&] {
    return proto::UniqueFd(socket(
        address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  });
  const int fd = connection->fd();
  if (connect(fd, address.ai_addr, address.ai_addrlen) != 0 &&
      errno != EINPROGRESS)
    return nullptr;
  pollfd watched = {.fd = fd, .events = POLLOUT};
  if (poll(&watched, 1, kConnectMilliseconds) != 1 ||
      watched.revents != POLLOUT)
    return nullptr;
  const int on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return connection;
}

// gRPC speaks TLS only on sockets of its own making, and does not say which
// those are.
std::vector<std::unique_ptr<PrivateSocket>> SocketsTo(
    const cluster::Address& address) {
  std::vector<std::optional<cluster::Address>> peers;
  const cluster::SocketAddresses found =
      cluster::LookUpTcp({address.HostToLookUp(), address.port});
  for (const addrinfo* next = found.get(); next != nullptr;
       next = next->ai_next) {
    peers.push_back(cluster::ToAddress(next->ai_addr, next->ai_addrlen));
  }
  std::vector<std::unique_ptr<PrivateSocket>> sockets;
  for (const int fd : cluster::NumbersIn("/proc/self/fd")) {
    const std::optional<cluster::Address> peer = cluster::RemoteAddressOf(fd);
    if (peer && std::count(peers.begin(), peers.end(), peer) > 0) {
      sockets.push_back(std::make_unique<PrivateSocket>(
          [fd] { return proto::UniqueFd(fd); }));
      sockets.back()->Release();
    }
  }
  return sockets;
}

// The daemon writes to a new connection only to say why it is hanging up.
absl::Status FindSocketRefusal(const std::string& name) {
  const proto::UniqueFd connection = proto::ConnectTo(name);
  if (!connection.valid()) {
    if (errno != EACCES) return absl::OkStatus();
    return absl::PermissionDeniedError(absl::StrCat(
        "The permissions of the socket or its folder keep user ", geteuid(),
        " out. The daemon's --socket-users can admit one."));
  }
  pollfd watched = {.fd = connection.get(), .events = POLLIN};
  std::array<char, 256> reason = {};
  if (poll(&watched, 1, /*timeout=*/1000) != 1 ||
      recv(watched.fd, reason.data(), reason.size() - 1, 0) <= 0) {
    return absl::OkStatus();
  }
  return absl::PermissionDeniedError(
      collectives::Printable(reason.data(), reason.size()));
}

}  // namespace

absl::StatusOr<DaemonAddress> DaemonAddress::Parse(absl::string_view text) {
  if (absl::ConsumePrefix(&text, "unix:")) {
    absl::ConsumePrefix(&text, "//");
    const std::string socket(text);
    if (!proto::SocketAddress::Parse(socket)) {
      return absl::InvalidArgumentError(
          absl::StrCat("The socket path \"", text,
                       "\" is empty, or longer than 107 bytes."));
    }
    const bool abstract = absl::ConsumePrefix(&text, "@");
    return DaemonAddress{
        absl::StrCat(abstract ? "unix-abstract:" : "unix:", text), socket};
  }
  MUSTER_ASSIGN_OR_RETURN(const cluster::Address address,
                          cluster::Address::Parse(text));
  return DaemonAddress{address.ToGrpcTarget(),
                       proto::DefaultSocketName(address.ToString()), address};
}

std::shared_ptr<grpc::Channel> DaemonAddress::Dial() const {
  grpc::ChannelArguments arguments = Arguments();
  if (!tcp || !credentials.tls) {
    return grpc::CreateCustomChannel(
        grpc_target, grpc::InsecureChannelCredentials(), arguments);
  }
  const cluster::Tls& tls = *credentials.tls;
  arguments.SetSslTargetNameOverride(cluster::kCertifiedName);
  return grpc::CreateCustomChannel(
      grpc_target,
      grpc::SslCredentials({tls.authorities, tls.key, tls.certificate}),
      arguments);
}

DaemonAddress::Connection DaemonAddress::Connect() const {
  if (tcp && credentials.tls) {
    std::shared_ptr<grpc::Channel> channel = Dial();
    if (!channel->WaitForConnected(
            std::chrono::system_clock::now() +
            std::chrono::milliseconds(kConnectMilliseconds)))
      return {};
    return {SocketsTo(*tcp), std::move(channel)};
  }
  std::unique_ptr<PrivateSocket> own;
  if (tcp) {
    const cluster::SocketAddresses found =
        cluster::LookUpTcp({tcp->HostToLookUp(), tcp->port});
    for (const addrinfo* next = found.get(); next != nullptr && !own;
         next = next->ai_next)
      own = ConnectTcp(*next);
  } else {
    own = std::make_unique<PrivateSocket>(
        [this] { return proto::ConnectTo(socket); });
  }
  if (own == nullptr || own->fd() < 0) return {};
  Connection connection{.channel = grpc::CreateCustomInsecureChannelFromFd(
                            "musterd", own->Release(), Arguments())};
  connection.sockets.push_back(std::move(own));
  return connection;
}

void DaemonAddress::Authorize(grpc::ClientContext& call) const {
  if (!tcp || credentials.token.empty()) return;
  call.AddMetadata(cluster::kTokenHeader,
                   absl::StrCat(cluster::kTokenPrefix, credentials.token));
}

absl::Status DaemonAddress::FindRefusal(const absl::Status& failure) const {
  if (!absl::IsUnavailable(failure)) return absl::OkStatus();
  if (!tcp) return FindSocketRefusal(socket);
  if (!cluster::MayBeTlsFault(failure)) return absl::OkStatus();
  return cluster::ProbeTls(*tcp, credentials.tls);
}

std::string NearestWayTo(const std::string& address) {
  const absl::StatusOr<DaemonAddress> parsed = DaemonAddress::Parse(address);
  if (!parsed.ok() || !parsed->tcp) return address;
  // An abstract socket has no owner but its listener.
  const proto::UniqueFd connection = proto::ConnectTo(parsed->socket);
  ucred peer = {};
  socklen_t size = sizeof(peer);
  const bool is_own = connection.valid() &&
                      getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED,
                                 &peer, &size) == 0 &&
                      peer.uid == geteuid();
  return is_own ? "unix:" + parsed->socket : address;
}

}  // namespace muster::client
