// musterd's command line.

#include <malloc.h>
#include <sys/resource.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "cluster/cluster_file.h"
#include "cluster/devices.h"
#include "proto/local_channel.h"
#include "server/daemon.h"
#include "server/link.h"
#include "server/log.h"

namespace muster::server {
namespace {

constexpr int kBadUsage = 2;

struct Flags {
  std::string cluster;
  std::string task;
  std::string devices;
  std::string listen;
  std::string socket;
  bool insecure = false;
  bool quiet = false;
  int parent = 0;
  int ready_fd = -1;
};

void DefineFlags(CLI::App& app, Flags& flags) {
  app.set_version_flag("--version", "musterd " MUSTER_VERSION);
  app.add_option("--cluster", flags.cluster,
                 "The cluster file, in YAML or JSON. Without one, this is the "
                 "only worker, at 127.0.0.1:7070")
      ->type_name("FILE");
  app.add_option(
         "--task", flags.task,
         "Which worker this is, such as worker:0, or \"resolver\" for a "
         "resolver that runs alone")
      ->type_name("TASK");
  app.add_option("--devices", flags.devices,
                 "A number of CPU devices, or a list such as gpu:0,gpu:1. The "
                 "default is the cluster file's, or 1")
      ->type_name("LIST");
  app.add_option("--listen", flags.listen,
                 "Where to listen, if not on the port of this task's address")
      ->type_name("HOST:PORT");
  app.add_option("--socket", flags.socket,
                 "A path for the Unix socket, in place of an abstract name")
      ->type_name("PATH");
  app.add_flag("--insecure", flags.insecure,
               "Listen beyond loopback, though anyone who reaches the port can "
               "join the group and read its tensors");
  app.add_flag("--quiet", flags.quiet, "Log only errors");
  // How the SDK and `muster run` keep hold of the daemons that they start.
  app.add_option("--parent", flags.parent)->group("");
  app.add_option("--ready-fd", flags.ready_fd)->group("");
  app.footer(
      "Example:\n"
      "  musterd --cluster cluster.yaml --task worker:0 --devices 2 &\n"
      "  MUSTER_ADDRESS=127.0.0.1:7070 my-program\n"
      "SIGTERM or Ctrl-C shuts it down cleanly.");
}

absl::StatusOr<cluster::ClusterSpec> ReadSpec(const Flags& flags) {
  if (!flags.cluster.empty()) return cluster::ReadClusterFile(flags.cluster);
  const absl::StatusOr<cluster::Address> address = cluster::Address::Parse(
      flags.listen.empty() ? "127.0.0.1:7070" : flags.listen);
  if (!address.ok()) return address.status();
  return cluster::ClusterSpec{.workers = {{{"worker", 0}, *address}}};
}

absl::StatusOr<int> FindSelf(const cluster::ClusterSpec& spec,
                             const std::string& task) {
  if (task != "resolver") return spec.FindSelf(task);
  if (spec.resolver) return kResolverIndex;
  return absl::InvalidArgumentError(
      "The cluster file has no \"resolver\" address, so the resolver runs in "
      "the first worker.");
}

// A daemon whose address is a host's name listens on every interface, since
// that name may mean 127.0.1.1 on the host itself, or an address outside a
// container.
absl::StatusOr<cluster::Address> ChooseListenAddress(
    const cluster::Address& own, const Flags& flags) {
  absl::StatusOr<cluster::Address> listen =
      !flags.listen.empty() ? cluster::Address::Parse(flags.listen)
      : own.IsLoopback()    ? own
                            : cluster::Address{"::", own.port};
  if (!listen.ok()) return listen;
  if (listen->host == "localhost") listen->host = "127.0.0.1";
  if (listen->IsLoopback() || flags.insecure) return listen;
  return absl::InvalidArgumentError(absl::StrCat(
      "To be reached at ", own.ToString(),
      ", musterd must listen beyond "
      "loopback, where anyone who reaches the port could join the group and "
      "read its tensors. On a network that you trust, add --insecure."));
}

absl::StatusOr<DaemonConfig> Configure(const Flags& flags) {
  const absl::StatusOr<cluster::ClusterSpec> spec = ReadSpec(flags);
  if (!spec.ok()) return spec.status();
  const absl::StatusOr<int> index = FindSelf(*spec, flags.task);
  if (!index.ok()) return index.status();
  const absl::StatusOr<cluster::Devices> devices =
      flags.devices.empty() ? spec->devices
                            : cluster::Devices::Parse(flags.devices);
  if (!devices.ok()) return devices.status();
  const bool is_worker = *index != kResolverIndex;
  const cluster::Address& own =
      is_worker ? spec->workers[*index].address : *spec->resolver;
  const absl::StatusOr<cluster::Address> listen =
      ChooseListenAddress(own, flags);
  if (!listen.ok()) return listen.status();

  ConfigureLog(is_worker ? spec->workers[*index].task.ToString() : "resolver",
               flags.quiet);
  return DaemonConfig{.spec = *spec,
                      .index = *index,
                      .devices = *devices,
                      .listen = *listen,
                      .socket = flags.socket.empty()
                                    ? proto::DefaultSocketName(own.ToString())
                                    : flags.socket,
                      .parent = flags.parent,
                      .on_ready = [fd = flags.ready_fd] {
                        const proto::UniqueFd ready(fd);
                        if (ready.valid() && write(fd, "\n", 1) != 1)
                          LogInfo("Nobody awaits it.");
                      }};
}

void PrepareProcess() {
  std::signal(SIGPIPE, SIG_IGN);
  // Distributions build it in, and it would slow each of gRPC's many locks.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  // gRPC allocates its receive buffers afresh. By default glibc would hand them
  // back to the kernel, and every byte received would cost a page fault.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 64 << 20);
  // Two connections for each peer, and a descriptor for each shared buffer.
  rlimit files = {};
  if (getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
}

int Main(int argc, char** argv) {
  CLI::App app(
      "musterd holds one worker's devices, and completes collectives "
      "with the other workers.",
      "musterd");
  Flags flags;
  DefineFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kBadUsage;
  }
  PrepareProcess();
  const absl::StatusOr<DaemonConfig> config = Configure(flags);
  const absl::Status status =
      config.ok() ? RunDaemon(*config) : config.status();
  if (status.ok()) return EXIT_SUCCESS;
  std::fputs(absl::StrCat("musterd: ", status.message(), "\n").c_str(), stderr);
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace muster::server

int main(int argc, char** argv) { return muster::server::Main(argc, argv); }
