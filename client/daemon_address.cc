#include "client/daemon_address.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cluster/address.h"
#include "proto/local_channel.h"
#include "proto/ring.h"

namespace muster::client {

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
                       proto::DefaultSocketName(address->ToString())};
}

std::shared_ptr<grpc::Channel> DaemonAddress::Dial() const {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(proto::kMaxRecordPartBytes);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);
  arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
  return grpc::CreateCustomChannel(
      grpc_target, grpc::InsecureChannelCredentials(), arguments);
}

}  // namespace muster::client
