#include "server/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>
#include <netdb.h>
#include <sys/socket.h>

#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <future>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include "absl/strings/str_cat.h"
#include "muster/v1/peer.grpc.pb.h"
#include "muster/v1/resolver.grpc.pb.h"
#include "muster/v1/worker.grpc.pb.h"
#include "server/gate.h"
#include "server/health.h"
#include "server/methods.h"
#include "server/transport_settings.h"

namespace muster::server {
namespace {

using std::chrono_literals::operator""ms;

// Only the last resort against a client that vanished and had not asked for
// pulses. Daemons and the SDK have quicker heartbeats of their own.
constexpr int kKeepaliveMs = 30'000;
// For status, health and reflection, which take a thread per call.
constexpr int kMostThreads = 64;
constexpr char kStatusMethod[] = "/muster.v1.Worker/GetStatus";

// gRPC would not say why it cannot listen, and is content with half of a
// dual-stack wildcard.
absl::Status CheckPort(const cluster::Address& address) {
  const auto failure = [&](absl::string_view why) {
    return absl::UnavailableError(
        absl::StrCat("Cannot listen on ", address.ToString(), ": ", why, "."));
  };
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error =
          getaddrinfo(address.host.c_str(),
                      std::to_string(address.port).c_str(), &hints, &found)) {
    return failure(gai_strerror(error));
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found,
                                                             freeaddrinfo);
  const proto::UniqueFd fd(socket(found->ai_family, SOCK_STREAM, 0));
  if (!fd.valid()) return absl::OkStatus();  // Without IPv6, gRPC takes IPv4.
  const int on = 1;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  if (bind(fd.get(), found->ai_addr, found->ai_addrlen) == 0) {
    return absl::OkStatus();
  }
  if (errno != EADDRINUSE) return failure(std::strerror(errno));
  return absl::AlreadyExistsError(
      failure("the port is already in use").message());
}

class Server final
    : public RpcServer,
      private v1::Worker::WithRawMethod_Session<v1::Worker::Service> {
 public:
  Server(const cluster::Credentials& credentials, Handlers handlers)
      : handlers_(std::move(handlers)), gate_(credentials) {}

  bool Listen(const cluster::Address& address) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    for (const auto& [key, value] : kTransportSettings) {
      builder.AddChannelArgument(key, value);
    }
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMostThreads));
    // Serve and GetStatus check these.
    gate_.Guard(builder, address,
                {kSessionMethod, kLinkMethod, kRegisterMethod, kEnrollMethod,
                 kStatusMethod});
    builder.RegisterService(this);
    builder.RegisterService(&peer_);
    builder.RegisterService(&resolver_);
    builder.RegisterService(&health_);
    queue_ = builder.AddCompletionQueue();
    loop_.emplace(*queue_);
    server_ = builder.BuildAndStart();
    if (server_ == nullptr) {
      loop_->Drain();
      return false;
    }
    Serve(*this, &Server::RequestSession, handlers_.session);
    Serve(peer_, &decltype(peer_)::RequestLink, handlers_.link);
    Serve(resolver_, &decltype(resolver_)::RequestRegister,
          handlers_.registration);
    Serve(resolver_, &decltype(resolver_)::RequestEnroll, handlers_.enrollment);
    return true;
  }

  EventLoop& loop() override { return *loop_; }

  void Adopt(proto::UniqueFd connection) override {
    grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
  }

  void StopServing() override { health_.StopServing(); }

  // gRPC's Shutdown waits for calls to end, and they end only as their queue is
  // polled, so it takes another thread.
  bool Shutdown() override {
    stopping_ = true;
    std::thread closer([this] {
      server_->Shutdown(std::chrono::system_clock::now() + 100ms);
      closed_ = true;
    });
    const absl::Time limit = loop_->now() + absl::Seconds(1);
    while (!closed_ && loop_->now() < limit) loop_->Poll(absl::Milliseconds(1));
    if (!closed_) {
      closer.detach();
      return false;
    }
    closer.join();
    loop_->Drain();
    return true;
  }

 private:
  template <typename Service, typename Method>
  void Serve(Service& service, Method request, const Stream::Acceptor& accept) {
    Stream::Serve(
        [&service, request, queue = queue_.get()](
            grpc::ServerContext* context, Stream::RawServerStream* stream,
            void* tag) {
          (service.*request)(context, stream, queue, queue, tag);
        },
        [this, &accept](Stream stream) {
          if (stopping_) return;
          const absl::Status verdict = gate_.Check(stream.context());
          verdict.ok() ? accept(std::move(stream)) : stream.Finish(verdict);
        });
  }

  // On one of gRPC's threads.
  grpc::Status GetStatus(grpc::ServerContext* context,
                         const v1::StatusRequest* request,
                         v1::WorkerStatus* response) override {
    // gRPC would run this even for a call that the gate had ended.
    if (const absl::Status verdict = gate_.Check(*context); !verdict.ok()) {
      return {grpc::StatusCode::UNAUTHENTICATED,
              std::string(verdict.message())};
    }
    auto promise =
        std::make_shared<std::promise<absl::StatusOr<v1::WorkerStatus>>>();
    auto answer = promise->get_future();
    loop_->Post([this, promise, question = *request] {
      if (stopping_) return;
      v1::WorkerStatus status;
      const absl::Status error = handlers_.status(question, status);
      if (!error.ok()) return promise->set_value(error);
      promise->set_value(std::move(status));
    });
    while (answer.wait_for(50ms) != std::future_status::ready) {
      if (stopping_ || context->IsCancelled()) {
        return {grpc::StatusCode::UNAVAILABLE, "The daemon is shutting down."};
      }
    }
    absl::StatusOr<v1::WorkerStatus> status = answer.get();
    if (status.ok()) response->Swap(&*status);
    return {static_cast<grpc::StatusCode>(status.status().code()),
            std::string(status.status().message())};
  }

  const Handlers handlers_;
  Gate gate_;
  v1::Peer::WithRawMethod_Link<v1::Peer::Service> peer_;
  v1::Resolver::WithRawMethod_Enroll<
      v1::Resolver::WithRawMethod_Register<v1::Resolver::Service>>
      resolver_;
  HealthService health_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::optional<EventLoop> loop_;
  std::unique_ptr<grpc::Server> server_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> closed_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const cluster::Address& address, const cluster::Credentials& credentials,
    Handlers handlers) {
  if (absl::Status status = CheckPort(address); !status.ok()) return status;
  auto server = std::make_unique<Server>(credentials, std::move(handlers));
  if (!server->Listen(address)) {
    return absl::UnavailableError(
        absl::StrCat("Cannot listen on ", address.ToString(), "."));
  }
  return server;
}

}  // namespace muster::server
