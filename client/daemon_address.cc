#include "client/daemon_address.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/create_channel_posix.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cluster/address.h"
#include "proto/local_channel.h"
#include "proto/ring.h"

namespace muster::client {
namespace {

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
  constexpr int kTimeoutMilliseconds = 3000;
  auto connection = std::make_unique<PrivateSocket>([&] {
    return proto::UniqueFd(socket(
        address.ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  });
  const int fd = connection->fd();
  if (connect(fd, address.ai_addr, address.ai_addrlen) != 0 &&
      errno != EINPROGRESS)
    return nullptr;
  pollfd watched = {.fd = fd, .events = POLLOUT};
  if (poll(&watched, 1, kTimeoutMilliseconds) != 1 ||
      watched.revents != POLLOUT)
    return nullptr;
  const int on = 1;
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on));
  return connection;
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
  const absl::StatusOr<cluster::Address> address =
      cluster::Address::Parse(text);
  if (!address.ok()) return address.status();
  return DaemonAddress{address->ToGrpcTarget(),
                       proto::DefaultSocketName(address->ToString()), *address};
}

std::shared_ptr<grpc::Channel> DaemonAddress::Dial() const {
  return grpc::CreateCustomChannel(
      grpc_target, grpc::InsecureChannelCredentials(), Arguments());
}

std::unique_ptr<PrivateSocket> DaemonAddress::Connect() const {
  if (!tcp) {
    auto local = std::make_unique<PrivateSocket>(
        [this] { return proto::ConnectTo(socket); });
    return local->fd() >= 0 ? std::move(local) : nullptr;
  }
  const addrinfo hints = {.ai_flags = AI_NUMERICSERV,
                          .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (getaddrinfo(tcp->host.c_str(), absl::StrCat(tcp->port).c_str(), &hints,
                  &found) != 0)
    return nullptr;
  std::unique_ptr<PrivateSocket> connection;
  for (const addrinfo* next = found; next != nullptr && !connection;
       next = next->ai_next) {
    connection = ConnectTcp(*next);
  }
  freeaddrinfo(found);
  return connection;
}

std::shared_ptr<grpc::Channel> DaemonAddress::Adopt(PrivateSocket& socket) {
  return grpc::CreateCustomInsecureChannelFromFd("musterd", socket.Release(),
                                                 Arguments());
}

}  // namespace muster::client
