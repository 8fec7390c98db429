#include "server/daemon.h"

#include <sched.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "collectives/gpu/gpus.h"
#include "server/local_session.h"
#include "server/log.h"
#include "server/mesh.h"
#include "server/remote_session.h"
#include "server/resolver_host.h"
#include "server/rpc_server.h"
#include "server/status_report.h"
#include "server/unix_listener.h"

namespace muster::server {
namespace {

// After work, the loop looks for more for this long before it sleeps. It yields
// between looks, so it takes no core from anyone who has a use for it.
constexpr absl::Duration kSpin = absl::Microseconds(500);
// Sessions that have yet to take a device count too.
constexpr size_t kMostSessions = size_t{4} * cluster::kMaxDevicesPerWorker;

proto::UniqueFd CatchStopSignals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGTERM);
  sigaddset(&signals, SIGINT);
  sigprocmask(SIG_BLOCK, &signals, nullptr);
  return proto::UniqueFd(signalfd(-1, &signals, SFD_CLOEXEC | SFD_NONBLOCK));
}

class Daemon {
 public:
  explicit Daemon(const DaemonConfig& config) : config_(config) {}

  absl::Status Start();
  void Run();

 private:
  EventLoop& loop() { return server_->loop(); }
  absl::Status OpenGpus();
  cluster::Address ResolverAddress() const;
  void AcceptSession(Stream stream);
  void Describe(v1::WorkerStatus& status);
  void Tick();
  void Turn();
  void Stop();

  const DaemonConfig& config_;
  const uint64_t incarnation_ = absl::ToUnixMicros(absl::Now());
  const proto::UniqueFd signals_ = CatchStopSignals();
  std::unique_ptr<collectives::Gpus> gpus_;  // Null without any.
  std::unique_ptr<RpcServer> server_;
  std::unique_ptr<UnixSocket> socket_;
  std::optional<UnixListener> listener_;
  std::optional<ResolverHost> resolver_;
  std::optional<Mesh> mesh_;
  std::vector<std::unique_ptr<Session>> sessions_;
  absl::Time last_work_ = absl::InfinitePast();
  bool stopping_ = false;
};

absl::Status Daemon::OpenGpus() {
  if (config_.index == kResolverIndex || config_.devices.gpus.empty())
    return absl::OkStatus();
  auto gpus = collectives::Gpus::Open(config_.devices.gpus, config_.index);
  if (!gpus.ok()) return gpus.status();
  gpus_ = *std::move(gpus);
  if (!gpus_->nccl().ok()) {
    LogError(
        absl::StrCat("Without NCCL, tensors on GPUs go through host memory: ",
                     gpus_->nccl().status().message(), "."));
  }
  return absl::OkStatus();
}

absl::Status Daemon::Start() {
  if (absl::Status status = OpenGpus(); !status.ok()) return status;
  const auto refuse = [](Stream& stream, absl::string_view why) {
    stream.Finish(absl::FailedPreconditionError(why));
  };
  absl::StatusOr<std::unique_ptr<RpcServer>> server = RpcServer::Start(
      config_.listen,
      {.session = [this](Stream stream) { AcceptSession(std::move(stream)); },
       .link =
           [this, refuse](Stream stream) {
             if (!mesh_) return refuse(stream, "This daemon is no worker.");
             mesh_->Accept(std::move(stream));
           },
       .registration =
           [this, refuse](Stream stream) {
             if (!resolver_)
               return refuse(stream, "This daemon is no resolver.");
             resolver_->Accept(std::move(stream));
           },
       .status = [this](v1::WorkerStatus& status) { Describe(status); }});
  if (!server.ok()) return server.status();
  server_ = *std::move(server);
  absl::StatusOr<std::unique_ptr<UnixSocket>> socket =
      UnixSocket::Bind(config_.socket);
  if (!socket.ok()) {
    if (!server_->Shutdown()) server_.release();
    return socket.status();
  }
  socket_ = *std::move(socket);

  if (config_.index == (config_.spec.resolver ? kResolverIndex : 0)) {
    resolver_.emplace(loop(), config_.spec, incarnation_);
  }
  UnixListener::Handlers handlers{
      .grpc = [this](proto::UniqueFd fd) { server_->Adopt(std::move(fd)); }};
  if (config_.index != kResolverIndex) {
    mesh_.emplace(loop(),
                  Identity{config_.spec, config_.index, incarnation_,
                           config_.devices, gpus_.get()},
                  ResolverAddress());
    handlers.channel = [this](proto::UniqueFd fd, auto mapping) {
      if (sessions_.size() >= kMostSessions) return;
      sessions_.push_back(std::make_unique<LocalSession>(
          loop(), mesh_->worker(), std::move(fd), std::move(mapping)));
    };
  }
  listener_.emplace(loop(), *socket_, incarnation_, std::move(handlers));
  loop().Watch(signals_.get(), [this] {
    signalfd_siginfo signal = {};
    stopping_ |= read(signals_.get(), &signal, sizeof(signal)) > 0;
  });
  loop().SetTick(kTick, [this] { Tick(); });
  LogInfo(absl::StrCat("Listening on ", config_.listen.ToString(), " and ",
                       config_.socket, "."));
  return absl::OkStatus();
}

cluster::Address Daemon::ResolverAddress() const {
  if (!resolver_) {
    return config_.spec.resolver.value_or(config_.spec.workers[0].address);
  }
  // The address that others know this daemon by may not lead here from here.
  const cluster::Address& own = config_.listen;
  const bool wildcard = own.host == "::" || own.host == "0.0.0.0";
  return {wildcard ? "127.0.0.1" : own.host, own.port};
}

void Daemon::AcceptSession(Stream stream) {
  if (!mesh_) {
    stream.Finish(absl::FailedPreconditionError(
        "This daemon is only the resolver. Connect to a worker."));
  } else if (sessions_.size() >= kMostSessions) {
    stream.Finish(absl::ResourceExhaustedError(
        absl::StrCat("The daemon has ", kMostSessions, " sessions already.")));
  } else {
    sessions_.push_back(std::make_unique<RemoteSession>(loop(), mesh_->worker(),
                                                        std::move(stream)));
  }
}

void Daemon::Describe(v1::WorkerStatus& status) {
  const cluster::ClusterSpec& spec = config_.spec;
  std::array<char, HOST_NAME_MAX + 1> host = {};
  gethostname(host.data(), host.size() - 1);
  status.set_cluster(spec.name);
  status.set_task(mesh_ ? mesh_->worker().self().task().ToString()
                        : "resolver");
  status.set_host(host.data());
  status.set_pid(getpid());
  status.set_incarnation(incarnation_);
  status.set_socket(config_.socket);
  status.set_resolver_address(
      spec.resolver.value_or(spec.workers[0].address).ToString());
  for (const cluster::WorkerSpec& worker : spec.workers) {
    v1::WorkerStatus::Peer& peer = *status.add_workers();
    peer.set_task(worker.task.ToString());
    peer.set_address(worker.address.ToString());
  }
  if (mesh_) {
    DescribeWorker(*mesh_, loop().now(), status);
  } else {
    DescribeResolver(resolver_->resolver(), status);
  }
}

void Daemon::Tick() {
  stopping_ |= config_.parent != 0 && getppid() != config_.parent;
  if (mesh_) mesh_->Tick();
  if (resolver_) resolver_->Tick();
  if (gpus_) gpus_->Tick(loop().now());
  if (listener_) listener_->Tick();
  for (const auto& session : sessions_) session->Tick();
}

void Daemon::Turn() {
  bool worked = false;
  bool settling = false;
  if (gpus_) gpus_->Advance();
  for (const auto& session : sessions_) worked |= session->Poll();
  worked |= mesh_ && mesh_->worker().Advance(loop().now());
  for (const auto& session : sessions_) {
    session->Flush();
    settling |= session->settling();
  }
  std::erase_if(sessions_, [](const auto& session) { return session->gone(); });
  if (worked || (gpus_ && gpus_->working())) last_work_ = loop().now();

  const bool spins = worked || loop().now() - last_work_ < kSpin;
  const bool sleeps = !spins && std::all_of(sessions_.begin(), sessions_.end(),
                                            [](const auto& session) {
                                              return session->Doze();
                                            });
  const bool in_call = mesh_ && mesh_->worker().in_call();
  const bool happened = loop().Poll(!sleeps    ? absl::ZeroDuration()
                                    : settling ? absl::Milliseconds(1)
                                               : kTick);
  if (!spins) {
    for (const auto& session : sessions_) session->WakeUp();
  }
  // Heartbeats alone are no reason to spin.
  if (happened && in_call) last_work_ = loop().now();
  if (spins && !worked && !happened) sched_yield();
}

void Daemon::Run() {
  while (!stopping_) Turn();
  Stop();
}

void Daemon::Stop() {
  LogInfo("Shutting down.");
  server_->StopServing();
  listener_.reset();
  socket_.reset();
  const auto end_sessions = [this] {
    for (;; Turn()) {
      std::erase_if(sessions_, [](const auto& session) {
        session->Poll();  // It may have just left.
        session->End(absl::UnavailableError("The daemon has shut down."),
                     "lost its daemon, which was told to stop,");
        return session->gone();
      });
      if (sessions_.empty()) return;
    }
  };
  end_sessions();
  if (mesh_) {
    mesh_->worker().SayFarewell();
    const absl::Time limit = loop().now() + kFarewellTimeout;
    while (!mesh_->worker().MayExit() && loop().now() < limit) Turn();
    end_sessions();
  }
  loop().SetTick(kTick, nullptr);
  mesh_.reset();
  resolver_.reset();
  // All that is owed has been done. gRPC's threads cannot be stopped, and
  // NCCL's
  // need not be waited for.
  if (!server_->Shutdown() || (gpus_ && gpus_->aborting()))
    std::_Exit(EXIT_SUCCESS);
}

}  // namespace

absl::Status RunDaemon(const DaemonConfig& config) {
  Daemon daemon(config);
  if (absl::Status status = daemon.Start(); !status.ok()) return status;
  if (config.on_ready) config.on_ready();
  daemon.Run();
  return absl::OkStatus();
}

}  // namespace muster::server
