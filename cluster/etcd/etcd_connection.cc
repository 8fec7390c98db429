#include "cluster/etcd/etcd_connection.h"

#include <grpcpp/completion_queue.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/byte_buffer.h>
#include <grpcpp/support/channel_arguments.h>

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cluster/security/certificate.h"
#include "cluster/spec/environment.h"
#include "collectives/base/stable_hash.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

// A renewal is a stream, which takes a single message just as well.
class UnaryCall final : public EtcdCall {
 public:
  UnaryCall(std::shared_ptr<grpc::Channel> channel, const EtcdRequest& request,
            absl::Duration timeout, grpc::CompletionQueue& queue, void* tag) {
    context_.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    // Or a member that is cut off from the others would wait, and not refuse.
    context_.AddMetadata("hasleader", "true");
    const grpc::Slice message(request.message);
    reader_ = grpc::GenericStub(std::move(channel))
                  .PrepareUnaryCall(&context_, request.method,
                                    grpc::ByteBuffer(&message, 1), &queue);
    reader_->StartCall();
    reader_->Finish(&reply_, &status_, tag);
  }

  void Cancel() override { context_.TryCancel(); }

  absl::StatusOr<std::string> TakeReply() override {
    grpc::Slice whole;
    if (status_.ok()) status_ = reply_.DumpToSingleSlice(&whole);
    if (status_.ok()) return std::string(whole.begin(), whole.end());
    const auto code = static_cast<absl::StatusCode>(status_.error_code());
    return absl::Status(code, code == absl::StatusCode::kDeadlineExceeded
                                  ? "no answer in time"
                                  : status_.error_message());
  }

 private:
  grpc::ClientContext context_;
  std::unique_ptr<grpc::GenericClientAsyncResponseReader> reader_;
  grpc::ByteBuffer reply_;
  grpc::Status status_;
};

}  // namespace

std::string EtcdPrefixOf(const ClusterSpec& spec) {
  // Equal loopback addresses on two hosts are two clusters.
  const uint64_t host = spec.workers[0].address.IsLoopback()
                            ? collectives::StableHash(HostName())
                            : 0;
  return absl::StrCat("/muster/", spec.name, "/",
                      absl::Hex(spec.Fingerprint() ^ host, absl::kZeroPad16),
                      "/");
}

absl::StatusOr<std::vector<EtcdConnection>> EtcdConnection::ToAll(
    const ClusterSpec& spec, const Security& security,
    const Credentials& credentials) {
  std::optional<Tls> own;
  if (!spec.etcd.empty() && !security.etcd_tls_dir.empty()) {
    MUSTER_ASSIGN_OR_RETURN(own, ReadEtcdTls(security.etcd_tls_dir));
  }
  std::vector<EtcdConnection> connections;
  for (const EtcdMember& member : spec.etcd) {
    EtcdConnection& connection = connections.emplace_back();
    connection.address_ = member.address;
    connection.tls_ = own;
    if (own || (!member.is_https &&
                (member.address.IsLoopback() || security.insecure)))
      continue;
    if (!credentials.tls) {
      return absl::FailedPreconditionError(absl::StrCat(
          "etcd at ", member.ToString(),
          " needs TLS. Give the folder with its ca.crt as "
          "security.etcd_tls_dir or MUSTER_ETCD_TLS_DIR, or give etcd and "
          "every host certificates from `muster certs`.",
          member.is_https ? ""
                          : " On a network that you trust, --insecure or "
                            "MUSTER_INSECURE=1 does without."));
    }
    connection.tls_ = credentials.tls;
    connection.certified_name_ = kCertifiedName;
  }
  return connections;
}

std::unique_ptr<EtcdCall> EtcdConnection::Start(const EtcdRequest& request,
                                                absl::Duration timeout,
                                                grpc::CompletionQueue& queue,
                                                void* tag) {
  if (!channel_) {
    grpc::ChannelArguments arguments;
    arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
    arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
    arguments.SetInt(GRPC_ARG_SERVICE_CONFIG_DISABLE_RESOLUTION, 1);
    arguments.SetMaxReceiveMessageSize(-1);
    if (!certified_name_.empty())
      arguments.SetSslTargetNameOverride(certified_name_);
    channel_ = grpc::CreateCustomChannel(
        tls_ ? "dns:///" + address_.ToString() : address_.ToGrpcTarget(),
        tls_ ? grpc::SslCredentials(
                   {tls_->authorities, tls_->key, tls_->certificate})
             : grpc::InsecureChannelCredentials(),
        arguments);
  }
  return std::make_unique<UnaryCall>(channel_, request, timeout, queue, tag);
}

absl::StatusOr<std::string> EtcdConnection::Call(const EtcdRequest& request,
                                                 absl::Duration timeout) {
  grpc::CompletionQueue queue;
  const std::unique_ptr<EtcdCall> call = Start(request, timeout, queue, this);
  void* tag = nullptr;
  bool ok = false;
  queue.Next(&tag, &ok);
  queue.Shutdown();
  queue.Next(&tag, &ok);
  return call->TakeReply();
}

}  // namespace muster::cluster
