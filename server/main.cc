// musterd's command line.

#include <malloc.h>
#include <sys/resource.h>

#include <CLI/CLI.hpp>
#include <csignal>
#include <cstdio>
#include <cstdlib>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "server/daemon/configuration.h"
#include "server/daemon/daemon.h"
#include "server/daemon/lifetime.h"
#include "server/loop/log.h"

namespace muster::server {
namespace {

constexpr int kBadUsage = 2;

struct Flags : DaemonFlags {
  bool quiet = false;
  Lifetime::Flags lifetime;
};

void DefineFlags(CLI::App& app, Flags& flags) {
  app.set_version_flag("--version", "musterd " MUSTER_VERSION);
  app.add_option(
         "--cluster", flags.cluster,
         "The cluster file, in YAML or JSON. Without one, the environment "
         "says, as `muster resolve` shows")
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
  app.add_option("--socket-users", flags.security.socket_users,
                 "Who gets in with no secret beside this user and root: users, "
                 "@groups, or * for anyone")
      ->delimiter(',')
      ->type_name("LIST");
  app.add_option("--tls-dir", flags.security.tls_dir,
                 "Require mutual TLS, with the ca.crt, tls.crt and tls.key in "
                 "this folder. `muster certs` makes one")
      ->type_name("DIR");
  app.add_option(
         "--token-file", flags.security.token_file,
         "Require the token in this file. MUSTER_TOKEN can hold one too")
      ->type_name("FILE");
  app.add_flag(
      "--insecure", flags.security.insecure,
      "With neither, listen beyond loopback and admit any user, though "
      "anyone who reaches the port can then read the group's tensors");
  app.add_option(
         "--metrics", flags.metrics.address,
         "Serve Prometheus metrics there, on loopback unless a host is given")
      ->type_name("[HOST:]PORT");
  app.add_flag(
      "--insecure-metrics", flags.metrics.insecure,
      "Let that host be beyond loopback, though metrics are plain HTTP");
  app.add_option("--dump-dir", flags.dump_dir,
                 "Write this worker's state there when a call fails, for "
                 "`muster explain`")
      ->type_name("DIR");
  app.add_flag("--quiet", flags.quiet, "Log only errors");
  // How the SDK and `muster run` keep hold of the daemons that they start.
  app.add_option("--parent", flags.lifetime.parent)->group("");
  app.add_option("--ready-fd", flags.lifetime.ready_fd)->group("");
  app.add_option("--lease-fd", flags.lifetime.lease_fd)->group("");
  app.footer(
      "Example:\n"
      "  musterd --cluster cluster.yaml --task worker:0 --devices 2 &\n"
      "  MUSTER_ADDRESS=127.0.0.1:7070 my-program\n"
      "SIGTERM or Ctrl-C shuts it down cleanly.");
}

absl::Status Serve(const Flags& flags, Lifetime& lifetime) {
  MUSTER_ASSIGN_OR_RETURN(const DaemonConfig config, Configure(flags));
  ConfigureLog(config.name, flags.quiet);
  return RunDaemon(config, lifetime);
}

void PrepareProcess() {
  std::signal(SIGPIPE, SIG_IGN);
  // gRPC would log every failed handshake, of which the daemon gives the cause
  // once, and a current one every connection that a peer closes.
  setenv("GRPC_VERBOSITY", "NONE", /*replace=*/0);
  // These would overrule the daemon: a blocking communicator stops its event
  // loop, and a fixed id would serve every group. The first also beats
  // nccl.conf.
  setenv("NCCL_COMM_BLOCKING", "0", /*replace=*/1);
  unsetenv("NCCL_COMM_ID");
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
  app.failure_message([](const CLI::App* /*app*/, const CLI::Error& error) {
    return absl::StrCat("musterd: ", collectives::PrintableLines(error.what()),
                        ". See `musterd --help`.\n");
  });
  Flags flags;
  DefineFlags(app, flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? EXIT_SUCCESS : kBadUsage;
  }
  PrepareProcess();
  Lifetime lifetime(flags.lifetime);
  const absl::Status status = Serve(flags, lifetime);
  if (status.ok()) return EXIT_SUCCESS;
  lifetime.OnFailed(status.message());
  std::fputs(absl::StrCat("musterd: ",
                          collectives::PrintableLines(status.message()), "\n")
                 .c_str(),
             stderr);
  return EXIT_FAILURE;
}

}  // namespace
}  // namespace muster::server

int main(int argc, char** argv) { return muster::server::Main(argc, argv); }
