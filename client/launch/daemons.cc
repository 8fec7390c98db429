#include "client/launch/daemons.h"

#include <dlfcn.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <numeric>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/launch/built_daemon.h"
#include "cluster/file/cluster_file.h"
#include "cluster/host/socket_address.h"
#include "collectives/base/status_macros.h"

namespace muster::client {
namespace {

constexpr absl::Duration kStartLimit = absl::Seconds(60);
// A little more than a daemon may take to drain.
constexpr absl::Duration kStopLimit = absl::Seconds(8);

absl::Status CheckLayout(const std::vector<cluster::Devices>& devices) {
  if (devices.empty() || devices.size() > cluster::kMaxWorkers) {
    return absl::InvalidArgumentError(
        absl::StrCat("A cluster has 1 to ", cluster::kMaxWorkers,
                     " workers, not ", devices.size(), "."));
  }
  absl::Status status;
  for (const cluster::Devices& each : devices) status.Update(each.Validate());
  return status;
}

absl::StatusOr<proto::UniqueFd> FileInMemory(const std::string& text) {
  proto::UniqueFd file(memfd_create("muster-cluster", MFD_CLOEXEC));
  if (!file.valid() || pwrite(file.get(), text.data(), text.size(), 0) !=
                           static_cast<ssize_t>(text.size())) {
    return absl::ErrnoToStatus(errno, "Cannot create a cluster file in memory");
  }
  return file;
}

// Waits for the byte by which a daemon says that it listens.
absl::Status AwaitReady(const std::string& task, const Process& process,
                        int ready_fd, absl::Time deadline) {
  while (absl::Now() < deadline) {
    pollfd ready = {.fd = ready_fd, .events = POLLIN};
    const bool woken = poll(&ready, 1, /*timeout=*/100) > 0;
    if (char byte; woken && read(ready_fd, &byte, 1) == 1) {
      return absl::OkStatus();
    }
    if (const std::optional<int> exit =
            woken ? process.WaitUntil(deadline) : process.Poll()) {
      return absl::UnavailableError(
          absl::StrCat("The daemon of ", task, " ", DescribeExit(*exit),
                       " before it listened. Any reason is on stderr."));
    }
  }
  return absl::DeadlineExceededError(
      absl::StrCat("The daemon of ", task, " did not listen within ",
                   absl::FormatDuration(kStartLimit), "."));
}

}  // namespace

std::string FindDaemon() {
  if (const char* path = std::getenv("MUSTER_DAEMON");
      path != nullptr && *path != '\0') {
    return path;
  }
  // The SDK may be part of a shared object, such as a Python module.
  Dl_info module = {.dli_fname = ""};
  dladdr(reinterpret_cast<void*>(&FindDaemon), &module);
  const std::filesystem::path candidates[] = {
      std::filesystem::path(module.dli_fname).replace_filename("musterd"),
      std::filesystem::path(ThisProgram()).replace_filename("musterd"),
      BuiltDaemon()};
  for (const std::filesystem::path& path : candidates) {
    if (path.is_absolute() && access(path.c_str(), X_OK) == 0) return path;
  }
  return "musterd";
}

absl::StatusOr<Process> StartDaemon(const ProcessOptions& options) {
  absl::StatusOr<Process> process = Process::Start(options);
  if (!absl::IsNotFound(process.status())) return process;
  return absl::NotFoundError(
      absl::StrCat(process.status().message(),
                   ". MUSTER_DAEMON can give the path of musterd."));
}

absl::StatusOr<ReservedPort> ReservedPort::Create() {
  proto::UniqueFd fd(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  sockaddr_in bound = {.sin_family = AF_INET,
                       .sin_addr = {htonl(INADDR_LOOPBACK)}};
  auto* name = reinterpret_cast<sockaddr*>(&bound);
  socklen_t size = sizeof(bound);
  const int on = 1;
  if (!fd.valid() ||
      setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
      bind(fd.get(), name, size) != 0 ||
      getsockname(fd.get(), name, &size) != 0) {
    return absl::ErrnoToStatus(errno, "Cannot find a free loopback port");
  }
  return ReservedPort{{"127.0.0.1", ntohs(bound.sin_port)}, std::move(fd)};
}

int TryToBind(const cluster::Address& address, int flags) {
  const cluster::SocketAddresses found = cluster::LookUpTcp(address, flags);
  if (!found) return EADDRNOTAVAIL;
  const proto::UniqueFd fd(
      socket(found->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int on = 1;
  setsockopt(fd.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on));
  return bind(fd.get(), found->ai_addr, found->ai_addrlen) == 0 ? 0 : errno;
}

absl::StatusOr<std::unique_ptr<Daemons>> Daemons::Start(DaemonOptions options) {
  MUSTER_RETURN_IF_ERROR(CheckLayout(options.devices));
  std::vector<int> workers(options.devices.size());
  std::iota(workers.begin(), workers.end(), 0);
  if (options.separate_resolver) workers.insert(workers.begin(), kResolver);

  auto daemons = absl::WrapUnique(new Daemons(std::move(options)));
  cluster::ClusterSpec& spec = daemons->options_.spec;
  spec.workers.clear();
  spec.resolver.reset();
  spec.task.reset();
  for (const int worker : workers) {
    MUSTER_ASSIGN_OR_RETURN(ReservedPort port, ReservedPort::Create());
    if (worker == kResolver) {
      spec.resolver = port.address;
    } else {
      spec.workers.push_back({{"worker", worker}, port.address});
    }
    daemons->ports_.push_back(std::move(port));
  }
  MUSTER_RETURN_IF_ERROR(daemons->Launch(workers));
  return daemons;
}

absl::StatusOr<std::unique_ptr<Daemons>> Daemons::StartOne(
    DaemonOptions options, int worker) {
  options.devices.assign(options.spec.workers.size(), 0);
  options.devices[worker] = options.spec.devices;
  auto daemons = absl::WrapUnique(new Daemons(std::move(options)));
  MUSTER_RETURN_IF_ERROR(daemons->Launch({worker}));
  return daemons;
}

Daemons::~Daemons() {
  for (const auto& [worker, process] : processes_) {
    process.Signal(SIGTERM);
    process.Signal(SIGCONT);
  }
  const absl::Time deadline = absl::Now() + kStopLimit;
  for (const auto& [worker, process] : processes_) process.WaitUntil(deadline);
}

int Daemons::size() const {
  int count = 0;
  for (const cluster::Devices& devices : options_.devices)
    count += devices.size();
  return count;
}

int Daemons::WorkerOf(int rank) const {
  const int last = static_cast<int>(options_.devices.size()) - 1;
  int worker = 0;
  while (worker < last && rank >= DevicesOf(worker).size()) {
    rank -= DevicesOf(worker++).size();
  }
  return worker;
}

int Daemons::SlotOf(int rank) const {
  for (int worker = WorkerOf(rank); worker > 0; --worker)
    rank -= DevicesOf(worker - 1).size();
  return rank;
}

ConnectOptions Daemons::OptionsFor(int rank) const {
  const int worker = WorkerOf(rank);
  const int slot = SlotOf(rank);
  const cluster::Devices& devices = DevicesOf(worker);
  // The daemon says what is wrong with a rank that it does not have.
  return {.address = spec().workers[worker].address.ToString(),
          .device =
              slot < devices.size() ? devices.NameOf(slot) : absl::StrCat(slot),
          .token = credentials().token,
          .tls_dir = credentials().tls ? credentials().tls->dir : ""};
}

std::vector<int> Daemons::started() const {
  std::vector<int> workers;
  workers.reserve(processes_.size());
  for (const auto& [worker, process] : processes_) workers.push_back(worker);
  return workers;
}

std::string Daemons::TaskOf(int worker) const {
  return worker == kResolver ? "resolver"
                             : spec().workers[worker].task.ToString();
}

pid_t Daemons::pid(int worker) const { return processes_.at(worker).pid(); }

std::optional<int> Daemons::Poll(int worker) {
  return processes_.at(worker).Poll();
}

absl::Status Daemons::Restart(int worker) {
  const Process& old = processes_.at(worker);
  old.Signal(SIGKILL);
  old.WaitUntil(absl::InfiniteFuture());
  return Launch({worker});
}

absl::Status Daemons::Launch(const std::vector<int>& workers) {
  std::map<int, proto::UniqueFd> ready;
  for (const int worker : workers) {
    MUSTER_ASSIGN_OR_RETURN(Pipe pipe, Pipe::Create());
    MUSTER_ASSIGN_OR_RETURN(Process process, Spawn(worker, pipe.writer.get()));
    processes_.insert_or_assign(worker, std::move(process));
    ready[worker] = std::move(pipe.reader);
  }
  const absl::Time deadline = absl::Now() + kStartLimit;
  absl::Status status;
  for (const auto& [worker, fd] : ready) {
    status.Update(
        AwaitReady(TaskOf(worker), processes_.at(worker), fd.get(), deadline));
  }
  return status;
}

absl::StatusOr<Process> Daemons::Spawn(int worker, int ready_fd) const {
  MUSTER_ASSIGN_OR_RETURN(const proto::UniqueFd file,
                          FileInMemory(cluster::FormatClusterFile(spec())));

  std::vector<std::string> command = {
      options_.daemon.empty() ? FindDaemon() : options_.daemon, "--quiet"};
  const auto add = [&command](const char* flag, const absl::AlphaNum& value) {
    command.insert(command.end(), {flag, std::string(value.Piece())});
  };
  add("--task", TaskOf(worker));
  if (worker != kResolver) add("--devices", DevicesOf(worker).ToString());
  add("--cluster", "/dev/fd/3");
  add("--ready-fd", 4);
  add("--parent", getpid());
  command.insert(command.end(), options_.flags.begin(), options_.flags.end());

  // Other users can read a command line, but not an environment.
  return StartDaemon({.command = std::move(command),
                      .environment = credentials().ToVariables(),
                      .descriptors = {kDevNull, kDevNull, STDERR_FILENO,
                                      file.get(), ready_fd}});
}

}  // namespace muster::client
