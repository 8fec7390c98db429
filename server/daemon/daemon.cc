#include "server/daemon/daemon.h"

#include <algorithm>
#include <cstdlib>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "cluster/spec/stall_clock.h"
#include "collectives/base/cpu_quota.h"
#include "collectives/base/status_macros.h"
#include "collectives/nccl/gpus.h"
#include "collectives/nccl/nccl_engine.h"
#include "server/daemon/bootstrap.h"
#include "server/daemon/spin_policy.h"
#include "server/loop/log.h"
#include "server/monitoring/dumper.h"
#include "server/monitoring/metrics.h"
#include "server/monitoring/stack_requests.h"
#include "server/monitoring/status_relay.h"
#include "server/monitoring/status_report.h"
#include "server/peer/elector.h"
#include "server/peer/mesh.h"
#include "server/peer/resolver_host.h"
#include "server/session/local_session.h"
#include "server/session/remote_session.h"
#include "server/session/unix_listener.h"
#include "server/transport/rpc_server.h"

namespace muster::server {
namespace {

// When a launcher restarts a job, the last daemon has the port until it has
// said its goodbyes.
constexpr absl::Duration kPortPatience = absl::Seconds(8);
static_assert(kPortPatience > kGoodbyeTimeout);
// If etcd has not heard by then that the office is free, the lease frees it.
constexpr absl::Duration kResignationPatience = absl::Milliseconds(300);
// Sessions that have yet to take a device count too.
constexpr size_t kMostSessions = size_t{4} * cluster::kMaxDevicesPerWorker;

const char* DescribeProtection(const cluster::Credentials& credentials) {
  if (credentials.token.empty())
    return credentials.tls ? ", with mutual TLS," : "";
  return credentials.tls ? ", with mutual TLS and a token," : ", with a token,";
}

bool IsOnOneHost(const cluster::ClusterSpec& spec) {
  return std::ranges::all_of(
      spec.workers, [&](const cluster::WorkerSpec& each) {
        return each.address.host == spec.workers.front().address.host;
      });
}

class Daemon {
 public:
  Daemon(const DaemonConfig& config, Lifetime& lifetime)
      : config_(config), lifetime_(lifetime) {}

  absl::Status Start();
  absl::Status Run();

 private:
  EventLoop& loop() { return server_->loop(); }
  absl::Status OpenGpus();
  absl::Status Listen();
  RpcServer::Handlers MakeHandlers();
  void OnListed(std::vector<cluster::WorkerSpec> workers, int self);
  absl::Status TakePlace();
  absl::Status StartWorker();
  Identity Identify() const;
  Mesh::Routes ChooseRoutes() const;
  absl::Status NotHere(absl::string_view why) const;
  void AcceptSession(Stream stream);
  v1::WorkerStatus Describe(const v1::StatusRequest& request,
                            const Job* only = nullptr);
  void AnswerStatus(const v1::StatusRequest& request, StatusRelay::Reply reply);
  void Tick();
  void Turn();
  void Stop();

  // Its workers and index change once, if the daemon must enroll to learn them.
  DaemonConfig config_;
  Lifetime& lifetime_;
  const uint64_t incarnation_ = absl::ToUnixMicros(absl::Now());
  std::unique_ptr<collectives::Gpus> gpus_;  // Null without any.
  std::unique_ptr<RpcServer> server_;
  std::unique_ptr<UnixSocket> socket_;
  std::optional<UnixListener> listener_;
  std::optional<Bootstrap> bootstrap_;
  std::optional<ResolverHost> resolver_;
  // These five, unless it is only the resolver.
  Identity identity_;
  std::optional<Mesh> mesh_;
  std::optional<Node> node_;
  std::optional<StatusRelay> relay_;
  std::optional<StackRequests> stack_requests_;
  // These three, if they are asked for.
  std::optional<Elector> elector_;
  std::unique_ptr<Metrics> metrics_;
  std::optional<Dumper> dumper_;
  std::vector<std::unique_ptr<Session>> sessions_;
  SpinPolicy spin_policy_;
  bool stopping_ = false;
  absl::Status failure_;
};

absl::Status Daemon::OpenGpus() {
  if (config_.index == kResolverIndex || config_.spec.devices.gpus.empty())
    return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(
      gpus_, collectives::Gpus::Open(
                 config_.spec.devices.gpus,
                 config_.launch ? config_.launch->enrollment->first_rank
                                : config_.index));
  if (!gpus_->nccl().ok()) {
    LogError(
        absl::StrCat("Without NCCL, tensors on GPUs go through host memory: ",
                     gpus_->nccl().status().message(), "."));
  }
  return absl::OkStatus();
}

absl::Status Daemon::Listen() {
  const absl::Time deadline = cluster::MonotonicNow() + kPortPatience;
  for (;;) {
    absl::StatusOr<std::unique_ptr<RpcServer>> server =
        RpcServer::Start(config_.listen, config_.credentials,
                         config_.spec.heartbeat_timeout, MakeHandlers());
    if (server.ok()) {
      server_ = *std::move(server);
      return absl::OkStatus();
    }
    if (!absl::IsAlreadyExists(server.status()) || !lifetime_.leased() ||
        cluster::MonotonicNow() >= deadline || !lifetime_.Hold()) {
      return server.status();
    }
    lifetime_.OnWaiting(absl::StrCat("this host's daemon waits for ",
                                     config_.listen.ToString(),
                                     ", which is in use"));
    absl::SleepFor(kTick);
  }
}

absl::Status Daemon::Start() {
  const int signals = lifetime_.CatchSignals();
  MUSTER_RETURN_IF_ERROR(OpenGpus());
  MUSTER_RETURN_IF_ERROR(Listen());
  loop().Watch(signals, [this] { stopping_ |= !lifetime_.Hold(); });
  loop().SetTick(kTick, [this] { Tick(); });
  if (config_.launch) {
    bootstrap_.emplace(
        loop(), config_,
        Bootstrap::Events{.waiting =
                              [this](const std::string& why) {
                                if (!node_) lifetime_.OnWaiting(why);
                              },
                          .listed = std::bind_front(&Daemon::OnListed, this)});
  } else {
    failure_ = TakePlace();
  }
  return absl::OkStatus();
}

RpcServer::Handlers Daemon::MakeHandlers() {
  return {.session = std::bind_front(&Daemon::AcceptSession, this),
          .link =
              [this](Stream stream) {
                if (mesh_) return mesh_->Accept(std::move(stream));
                stream.Finish(NotHere("This daemon is no worker."));
              },
          .registration =
              [this](Stream stream) {
                if (resolver_) return resolver_->Accept(std::move(stream));
                stream.Finish(
                    elector_ ? absl::UnavailableError("it is not in office")
                             : NotHere("This daemon is no resolver."));
              },
          .enrollment =
              [this](Stream stream) {
                if (bootstrap_) return bootstrap_->Accept(std::move(stream));
                stream.Finish(NotTheFirstDaemon());
              },
          .status = std::bind_front(&Daemon::AnswerStatus, this)};
}

// The error for a call to a part that this daemon does not have, or not yet.
absl::Status Daemon::NotHere(absl::string_view why) const {
  if (node_ || resolver_ || !bootstrap_)
    return absl::FailedPreconditionError(why);
  return absl::UnavailableError("it waits for the list of workers: " +
                                bootstrap_->awaited());
}

void Daemon::OnListed(std::vector<cluster::WorkerSpec> workers, int self) {
  if (stopping_) return;
  if (!node_) {
    config_.spec.workers = std::move(workers);
    config_.index = self;
    failure_ = TakePlace();
  } else if (workers != config_.spec.workers) {
    failure_ = absl::FailedPreconditionError(
        "The job has started again, on other hosts.");
  }
}

absl::Status Daemon::TakePlace() {
  const cluster::ClusterSpec& spec = config_.spec;
  if (config_.socket.empty()) {
    config_.socket = proto::DefaultSocketName(
        (config_.index == kResolverIndex ? *spec.resolver
                                         : spec.workers[config_.index].address)
            .ToString());
  }
  MUSTER_ASSIGN_OR_RETURN(
      socket_,
      UnixSocket::Bind(config_.socket, /*open_to_all=*/!config_.acl.empty()));

  if (!spec.elects_resolver() &&
      config_.index == (spec.resolver ? kResolverIndex : 0)) {
    resolver_.emplace(loop(), config_.spec, incarnation_);
  }
  UnixListener::Handlers handlers{
      .grpc = [this](proto::UniqueFd fd) { server_->Adopt(std::move(fd)); }};
  if (config_.index != kResolverIndex) {
    MUSTER_RETURN_IF_ERROR(StartWorker());
    handlers.channel = [this](proto::UniqueFd fd, auto mapping) {
      if (sessions_.size() >= kMostSessions) return;
      sessions_.push_back(std::make_unique<LocalSession>(
          loop(), *node_, gpus_.get(), std::move(fd), std::move(mapping)));
    };
  }
  listener_.emplace(loop(), *socket_, config_.acl, incarnation_,
                    std::move(handlers));
  LogInfo(absl::StrCat("Listening on ", config_.listen.ToString(),
                       DescribeProtection(config_.credentials), " and ",
                       config_.socket, "."));
  lifetime_.OnReady(config_.socket);
  return absl::OkStatus();
}

absl::Status Daemon::StartWorker() {
  identity_ = Identify();
  mesh_.emplace(loop(), identity_, ChooseRoutes(), config_.credentials);
  mesh_->Start(node_.emplace(identity_, *mesh_));
  if (identity_.spec.elects_resolver())
    elector_.emplace(loop(), config_.etcd, *node_, *mesh_, resolver_).Tick();
  relay_.emplace(loop(), identity_.spec,
                 std::bind_front(&Mesh::CandidatesOf, &*mesh_),
                 config_.credentials);
  stack_requests_.emplace(node_->stacks());
  if (!config_.dump_dir.empty()) {
    MUSTER_ASSIGN_OR_RETURN(
        std::unique_ptr<DumpFile> file,
        DumpFile::Open(config_.dump_dir, identity_.task().ToString()));
    dumper_.emplace(
        loop(), *node_, *stack_requests_,
        [this](const Job& job) { return Describe({}, &job); }, std::move(file));
  }
  if (!config_.metrics) return absl::OkStatus();
  MUSTER_ASSIGN_OR_RETURN(
      metrics_, Metrics::Serve(*config_.metrics, *node_, mesh_->traffic()));
  return absl::OkStatus();
}

Identity Daemon::Identify() const {
  Identity self{config_.spec, config_.index, incarnation_,
                config_.spec.devices};
  self.serves_one_launch = config_.has_launcher && lifetime_.leased();
  if (IsOnOneHost(config_.spec)) self.shared_cores = collectives::UsableCores();
  if (gpus_ == nullptr) return self;
  const auto& nccl = gpus_->nccl();
  for (const int index : self.devices.gpus)
    self.gpus[index] = {index, gpus_->at(index).identity,
                        nccl.ok() ? (*nccl)->version() : 0};
  if (!nccl.ok()) return self;
  self.make_nccl_engine = [gpus = gpus_.get()](
                              const collectives::GroupView& view,
                              collectives::Outbox& outbox) {
    return std::make_unique<collectives::NcclEngine>(view, outbox, *gpus);
  };
  return self;
}

Mesh::Routes Daemon::ChooseRoutes() const {
  const cluster::ClusterSpec& spec = config_.spec;
  Mesh::Routes routes = {
      .resolver = resolver_ ? config_.OwnAddress()
                            : spec.resolver.value_or(spec.workers[0].address),
      .contact = config_.contact};
  routes.contact.worker = config_.index;
  if (bootstrap_) {
    routes.resolver = bootstrap_->first_worker();
    routes.first_host = routes.resolver.host;
  }
  if (spec.elects_resolver()) routes.resolver = config_.OwnAddress();
  return routes;
}

void Daemon::AcceptSession(Stream stream) {
  if (!node_) {
    stream.Finish(
        NotHere("This daemon is only the resolver. Connect to a worker."));
  } else if (sessions_.size() >= kMostSessions) {
    stream.Finish(absl::ResourceExhaustedError(
        absl::StrCat("The daemon has ", kMostSessions, " sessions already.")));
  } else {
    sessions_.push_back(std::make_unique<RemoteSession>(
        loop(), *node_, gpus_.get(), std::move(stream)));
  }
}

v1::WorkerStatus Daemon::Describe(const v1::StatusRequest& request,
                                  const Job* only) {
  v1::WorkerStatus status =
      DescribeDaemon(config_.spec, incarnation_, config_.socket);
  if (node_) {
    DescribeWorker(*node_, mesh_->traffic(), loop().now(), status, request,
                   only);
  } else {
    DescribeResolver(resolver_->resolver(), status);
  }
  return status;
}

void Daemon::AnswerStatus(const v1::StatusRequest& request,
                          StatusRelay::Reply reply) {
  if (request.has_echo()) {
    v1::WorkerStatus echo;
    echo.set_echo(request.echo());
    reply(std::move(echo));
  } else if (request.relay_to().empty() && request.stacks() && node_) {
    stack_requests_->Add(Describe(request), std::move(reply), loop().now());
  } else if (request.relay_to().empty() && (node_ || resolver_)) {
    reply(Describe(request));
  } else if (relay_) {
    relay_->Ask(request, std::move(reply));
  } else {
    reply(NotHere("This daemon is only the resolver, and asks no others."));
  }
}

void Daemon::Tick() {
  stopping_ |= !lifetime_.Hold();
  if (bootstrap_) bootstrap_->Tick();
  // Before the worker, whose timeouts they may extend.
  for (const auto& session : sessions_) session->Tick();
  if (mesh_) mesh_->Tick();
  if (relay_) relay_->Tick();
  if (stack_requests_) stack_requests_->Tick(loop().now());
  if (metrics_) metrics_->Tick(loop().now());
  if (elector_) elector_->Tick();
  if (resolver_) resolver_->Tick();
  if (gpus_) gpus_->Tick(loop().now());
  server_->Tick();
  if (listener_) listener_->Tick();
}

void Daemon::Turn() {
  bool worked = false;
  bool settling = false;
  if (gpus_) gpus_->Advance();
  for (const auto& session : sessions_) worked |= session->Poll();
  worked |= node_ && node_->Advance(loop().now());
  for (const auto& session : sessions_) {
    session->Flush();
    settling |= session->settling();
  }
  std::erase_if(sessions_, [](const auto& session) { return session->gone(); });
  const bool busy = worked || (gpus_ && gpus_->working());
  if (busy) spin_policy_.NoteWork(loop().now());

  const bool spins = busy || spin_policy_.Spins(loop().now());
  const bool sleeps = !spins && std::all_of(sessions_.begin(), sessions_.end(),
                                            [](const auto& session) {
                                              return session->PrepareToSleep();
                                            });
  const bool in_call = node_ && node_->in_call();
  const int64_t heartbeats = in_call ? node_->heartbeats() : 0;
  const bool happened = server_->Poll(!sleeps    ? absl::ZeroDuration()
                                      : settling ? absl::Milliseconds(1)
                                                 : kTick);
  if (!spins) {
    for (const auto& session : sessions_) session->WakeUp();
  }
  // Heartbeats alone are no reason to spin.
  if (happened && in_call && node_->heartbeats() == heartbeats)
    spin_policy_.NoteWork(loop().now());
  if (spins && !worked && !happened) spin_policy_.Yield(sessions_);
}

absl::Status Daemon::Run() {
  while (!stopping_ && failure_.ok()) Turn();
  Stop();
  return failure_;
}

void Daemon::Stop() {
  if (failure_.ok()) LogInfo("Shutting down.");
  bootstrap_.reset();
  server_->StopServing();
  listener_.reset();
  socket_.reset();
  // With its lease gone, a process whose session is open is on its way out.
  const char* event = lifetime_.outlived()
                          ? "exited"
                          : "lost its daemon, which was told to stop,";
  const auto end_sessions = [this, event] {
    for (;; Turn()) {
      std::erase_if(sessions_, [event](const auto& session) {
        session->Poll();  // It may have just left.
        session->End(absl::UnavailableError("The daemon has shut down."),
                     event);
        return session->gone();
      });
      if (sessions_.empty()) return;
    }
  };
  end_sessions();
  if (node_) {
    stack_requests_->Tick(loop().now());
    node_->SayGoodbye();
    const absl::Time limit = loop().now() + kGoodbyeTimeout;
    while (!node_->MayExit() && loop().now() < limit) Turn();
    end_sessions();
  }
  if (elector_) {
    elector_->election().Resign();
    const absl::Time limit = loop().now() + kResignationPatience;
    while (!elector_->election().has_resigned() && loop().now() < limit) Turn();
    end_sessions();
  }
  loop().SetTick(kTick, nullptr);
  elector_.reset();
  stack_requests_.reset();
  dumper_.reset();
  metrics_.reset();
  relay_.reset();
  node_.reset();
  mesh_.reset();
  resolver_.reset();
  // All that is owed has been done. gRPC's threads cannot be stopped, and
  // NCCL's need not be waited for.
  if (!server_->Shutdown() || (gpus_ && gpus_->aborting())) {
    if (!failure_.ok()) LogError(failure_.message());
    std::_Exit(failure_.ok() ? EXIT_SUCCESS : EXIT_FAILURE);
  }
}

}  // namespace

absl::Status RunDaemon(const DaemonConfig& config, Lifetime& lifetime) {
  Daemon daemon(config, lifetime);
  const absl::Status started = daemon.Start();
  return started.ok() ? daemon.Run() : started;
}

}  // namespace muster::server
