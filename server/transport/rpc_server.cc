#include "server/transport/rpc_server.h"

#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>
#include <grpcpp/server_posix.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <future>
#include <list>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/status_macros.h"
#include "muster/v1/peer.grpc.pb.h"
#include "muster/v1/resolver.grpc.pb.h"
#include "muster/v1/worker.grpc.pb.h"
#include "server/codec/methods.h"
#include "server/loop/accept_loop.h"
#include "server/transport/auth_interceptor.h"
#include "server/transport/authenticator.h"
#include "server/transport/health.h"
#include "server/transport/receive_limit.h"
#include "server/transport/tcp_connections.h"
#include "server/transport/tcp_sockets.h"
#include "server/transport/transport_settings.h"

namespace muster::server {
namespace {

using std::chrono_literals::operator""ms;

// Only the last resort against a client that vanished and had not asked for
// pulses. Daemons and the SDK have quicker heartbeats of their own.
constexpr absl::Duration kLeastKeepalive = absl::Seconds(30);
// For status, health and reflection, which take a thread per call.
constexpr int kMostThreads = 64;

void ConfigurePings(grpc::ServerBuilder& builder, int keepalive_ms) {
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive_ms);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive_ms);
  // A current gRPC goes by this one, and has no macro for it.
  builder.AddChannelArgument("grpc.http2.ping_timeout_ms", keepalive_ms);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  // A client may ping as often as it likes, with or without a call.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(
      GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
}

class Server final
    : public RpcServer,
      private v1::Worker::WithRawMethod_Session<
          v1::Worker::WithStreamedUnaryMethod_GetStatus<v1::Worker::Service>> {
 public:
  Server(std::vector<proto::UniqueFd> sockets,
         const cluster::Credentials& credentials, Handlers handlers)
      : sockets_(std::move(sockets)),
        handlers_(std::move(handlers)),
        authenticator_(credentials, connections_) {}

  bool Listen(int keepalive_ms) {
    grpc::reflection::InitProtoReflectionServerBuilderPlugin();
    grpc::ServerBuilder builder;
    for (const auto& [key, value] : kTransportSettings) {
      builder.AddChannelArgument(key, value);
    }
    ConfigurePings(builder, keepalive_ms);
    builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMostThreads));
    acceptor_ = builder.experimental().AddExternalConnectionAcceptor(
        grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
        authenticator_.PortCredentials());
    AddAuthInterceptor(
        builder, {kSessionMethod, kLinkMethod, kRegisterMethod, kEnrollMethod},
        [this](grpc::ServerContextBase& call) {
          WatchOrRefusal admission = Admit(call, Caller::kClient);
          loop_->Post([] {});  // The limit is due, so it must wake.
          return admission;
        });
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
    Serve(*this, &Server::RequestSession, Caller::kClient, handlers_.session);
    Serve(peer_, &decltype(peer_)::RequestLink, Caller::kDaemon,
          handlers_.link);
    Serve(resolver_, &decltype(resolver_)::RequestRegister, Caller::kDaemon,
          handlers_.registration);
    Serve(resolver_, &decltype(resolver_)::RequestEnroll, Caller::kDaemon,
          handlers_.enrollment);
    for (const proto::UniqueFd& socket : sockets_) AcceptAt(socket.get());
    return true;
  }

  EventLoop& loop() override { return *loop_; }

  bool Poll(absl::Duration wait) override {
    if (loop_->Poll(std::min(wait, limit_.due() - loop_->now()))) return true;
    limit_.OnIdle(loop_->now());
    return false;
  }

  void Tick() override {
    for (AcceptLoop& accept_loop : accept_loops_) accept_loop.Tick();
    connections_.Tick(loop_->now());
  }

  void Adopt(proto::UniqueFd connection) override {
    grpc::AddInsecureChannelFromFd(server_.get(), connection.Release());
  }

  void StopServing() override { health_.StopServing(); }

  // gRPC's Shutdown waits for calls to end, and they end only as their queue is
  // polled, so it takes another thread.
  bool Shutdown() override {
    stopping_ = true;
    accept_loops_.clear();
    sockets_.clear();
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
  using Caller = ReceiveLimit::Caller;

  void AcceptAt(int socket) {
    accept_loops_.emplace_back(
        *loop_, socket, [this, socket](proto::UniqueFd connection) {
          if (!authenticator_.OnConnection(connection.get())) return;
          grpc::experimental::ExternalConnectionAcceptor::
              NewConnectionParameters parameters;
          parameters.listener_fd = socket;
          parameters.fd = connection.Release();
          acceptor_->HandleNewConnection(&parameters);
        });
  }

  // On any thread.
  WatchOrRefusal Admit(grpc::ServerContextBase& call, Caller caller) {
    MUSTER_RETURN_IF_ERROR(authenticator_.Check(call));
    const std::optional<TcpConnection> tcp = connections_.Find(call.peer());
    if (!tcp) return std::unique_ptr<ReceiveLimit::Watch>();
    return std::make_unique<ReceiveLimit::Watch>(limit_, *tcp, call.c_call(),
                                                 caller);
  }

  template <typename Service, typename Method>
  void Serve(Service& service, Method request, Caller caller,
             const Stream::Acceptor& accept) {
    Stream::Serve(
        [&service, request, queue = queue_.get()](
            grpc::ServerContext* context, Stream::RawServerStream* stream,
            void* tag) {
          (service.*request)(context, stream, queue, queue, tag);
        },
        [this, caller, &accept](Stream stream) {
          if (stopping_) return;
          WatchOrRefusal admission = Admit(stream.context(), caller);
          if (!admission.ok()) return stream.Finish(admission.status());
          if (std::shared_ptr watch = *std::move(admission)) {
            stream.SetObserver([watch] { watch->OnMessage(); });
          }
          accept(std::move(stream));
        });
  }

  // On one of gRPC's threads.
  grpc::Status StreamedGetStatus(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::StatusRequest, v1::WorkerStatus>* stream)
      override {
    // gRPC runs this even for a call that the interceptor has ended.
    if (const absl::Status verdict = authenticator_.Check(*context);
        !verdict.ok()) {
      return {grpc::StatusCode::UNAUTHENTICATED,
              std::string(verdict.message())};
    }
    v1::StatusRequest request;
    if (!stream->Read(&request)) {
      return {grpc::StatusCode::INVALID_ARGUMENT,
              "The call has no valid StatusRequest."};
    }
    auto promise =
        std::make_shared<std::promise<absl::StatusOr<v1::WorkerStatus>>>();
    auto answer = promise->get_future();
    loop_->Post([this, promise, question = std::move(request)] {
      if (stopping_) return;
      handlers_.status(question,
                       [promise](absl::StatusOr<v1::WorkerStatus> status) {
                         promise->set_value(std::move(status));
                       });
    });
    while (answer.wait_for(50ms) != std::future_status::ready) {
      if (stopping_ || context->IsCancelled()) {
        return {grpc::StatusCode::UNAVAILABLE, "The daemon is shutting down."};
      }
    }
    const absl::StatusOr<v1::WorkerStatus> status = answer.get();
    if (status.ok()) stream->Write(*status);
    return {static_cast<grpc::StatusCode>(status.status().code()),
            std::string(status.status().message())};
  }

  std::vector<proto::UniqueFd> sockets_;
  const Handlers handlers_;
  TcpConnections connections_;
  Authenticator authenticator_;
  ReceiveLimit limit_{kMaxMessageBytes};
  v1::Peer::WithRawMethod_Link<v1::Peer::Service> peer_;
  v1::Resolver::WithRawMethod_Enroll<
      v1::Resolver::WithRawMethod_Register<v1::Resolver::Service>>
      resolver_;
  HealthService health_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::optional<EventLoop> loop_;
  std::unique_ptr<grpc::Server> server_;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor_;
  std::list<AcceptLoop> accept_loops_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> closed_ = false;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RpcServer>> RpcServer::Start(
    const cluster::Address& address, const cluster::Credentials& credentials,
    absl::Duration heartbeat_timeout, Handlers handlers) {
  // A link that closed before it was found stalled would look like a death.
  const auto keepalive_ms = static_cast<int>(absl::ToInt64Milliseconds(
      std::max(kLeastKeepalive, 2 * heartbeat_timeout)));
  MUSTER_ASSIGN_OR_RETURN(std::vector<proto::UniqueFd> sockets,
                          ListenOnTcp(address, keepalive_ms));
  auto server = std::make_unique<Server>(std::move(sockets), credentials,
                                         std::move(handlers));
  if (!server->Listen(keepalive_ms)) {
    return absl::UnavailableError(
        absl::StrCat("Cannot listen on ", address.ToString(), "."));
  }
  return server;
}

}  // namespace muster::server
