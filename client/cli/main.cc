// The `muster` command. CLI11 is slow to compile, so this file only parses.

#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <iostream>
#include <memory>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "cluster/spec/spec.h"

namespace muster::cli {
namespace {

constexpr int kMaxCount = 1'000'000;

// Shows an option's placeholder, and not its type, range and relations.
class PlainHelp : public CLI::Formatter {
 public:
  std::string make_option_opts(const CLI::Option* option) const override {
    const std::string& placeholder = option->get_option_text();
    return placeholder.empty() ? "" : absl::StrCat(" ", placeholder);
  }
};

template <typename T>
CLI::Option* AddOption(CLI::App& command, const char* name,
                       const char* placeholder, T& value, const char* help) {
  return command.add_option(name, value, help)->option_text(placeholder);
}

CLI::Option* AddCluster(CLI::App& command, cluster::ClusterFlags& flags) {
  return AddOption(command, "--cluster", "FILE", flags.cluster,
                   "A cluster file, in place of what the environment says");
}

CLI::Option* AddTask(CLI::App& command, cluster::ClusterFlags& flags) {
  return AddOption(command, "--task", "TASK", flags.task,
                   "This host's worker, such as worker:1");
}

void AddCredentials(CLI::App& command, cluster::Security& flags) {
  AddOption(command, "--tls-dir", "DIR", flags.tls_dir,
            "For mutual TLS (default MUSTER_TLS_DIR)");
  AddOption(command, "--token-file", "FILE", flags.token_file,
            "The shared token (default MUSTER_TOKEN)");
}

void AddInsecure(CLI::App& command, cluster::Security& flags) {
  command.add_flag("--insecure", flags.insecure,
                   "Allow listening beyond loopback with neither");
}

CLI::App* AddRun(CLI::App& app, RunFlags& flags) {
  CLI::App* run = app.add_subcommand(
      "run", "Start daemons, and a copy of a command for each device");
  CLI::Option* workers = AddOption(*run, "--workers", "W", flags.workers,
                                   "Workers to start on this host (default 1)")
                             ->check(CLI::Range(1, cluster::kMaxWorkers));
  AddOption(*run, "--devices", "D", flags.devices,
            "Devices of each: a count, or names such as gpu:0,gpu:1");
  run->add_flag("--keep-going", flags.keep_going,
                "Leave the others running when a replica fails");
  AddOption(*run, "--max-restarts", "N", flags.max_restarts,
            "Restart each failed replica or daemon up to N times")
      ->check(CLI::Range(0, kMaxCount));
  AddCluster(*run, flags.cluster)->excludes(workers);
  AddTask(*run, flags.cluster)->excludes(workers);
  AddOption(*run, "--listen", "HOST:PORT", flags.listen,
            "Where it listens, if not at its address in the cluster")
      ->excludes(workers);
  AddCredentials(*run, flags.cluster.security);
  AddInsecure(*run, flags.cluster.security);
  run->add_option("COMMAND", flags.command,
                  "The program and its arguments; {rank} is replaced")
      ->required();
  run->footer(R"(Examples:
  muster run --workers 2 --devices 2 -- python train.py
  muster run --workers 2 --devices 'gpu:0,gpu:1;gpu:2,gpu:3' -- ./train
  muster run --workers 3 --max-restarts 1 -- ./train --log log-{rank}.txt
  muster run --cluster cluster.yaml --task worker:1 --tls-dir tls -- ./train

Each copy gets MUSTER_ADDRESS, MUSTER_DEVICE, RANK, WORLD_SIZE, LOCAL_RANK,
LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT. The exit status is that of the
first one to fail.)");
  return run;
}

// Where the command starts among the words of `muster run`, or their end.
int FindCommand(const CLI::App& run, int argc, char** argv) {
  int at = 2;
  while (at < argc && argv[at][0] == '-') {
    const std::string word = argv[at++];
    if (word == "--") break;
    const CLI::Option* option = run.get_option_no_throw(word);
    if (option != nullptr && option->get_items_expected_min() > 0) ++at;
  }
  return std::min(at, argc);
}

void AddFileFlags(CLI::App& command, FileFlags& flags) {
  command.add_option("IN", flags.input, "This replica's .npy file")->required();
  AddOption(command, "-o,--output", "OUT", flags.output,
            "The .npy file to write (required)")
      ->required();
  AddOption(command, "--hint", "HINT", flags.hint,
            "auto (default), ring or nccl");
  AddOption(command, "--name", "NAME", flags.name,
            "A name for the call, the same on every replica");
  AddOption(command, "--key", "K", flags.key, "An explicit instance key");
  AddOption(command, "--timeout", "TIME", flags.timeout,
            "Such as 30s (default MUSTER_TIMEOUT, or 10m)");
  AddOption(command, "--address", "ADDRESS", flags.address,
            "HOST:PORT or unix:PATH (default MUSTER_ADDRESS)");
  AddOption(command, "--device", "DEVICE", flags.device,
            "Such as cpu:1 (default MUSTER_DEVICE, or any)");
}

CLI::App* AddAllGather(CLI::App& app, GatherFlags& flags) {
  CLI::App* gather = app.add_subcommand(
      "all-gather", "Join the replicas' .npy files along an axis");
  AddOption(*gather, "--axis", "A", flags.axis,
            "The axis along which lengths may differ (default 0)");
  gather->add_flag("--padded", flags.padded,
                   "Pad every part to the longest on the wire");
  gather->add_flag("--strict", flags.strict, "Insist on equal shapes");
  AddFileFlags(*gather, flags.file);
  gather->footer(R"(Example, in which {rank} stands for each replica's rank:
  muster run --workers 3 -- muster all-gather --axis -1 part-{rank}.npy -o all.npy)");
  return gather;
}

CLI::App* AddAllReduce(CLI::App& app, ReduceFlags& flags) {
  CLI::App* reduce = app.add_subcommand(
      "all-reduce", "Combine the replicas' .npy files element by element");
  AddOption(*reduce, "--op", "OP", flags.op,
            "sum (default), mean, prod, min, max, and, or, xor");
  AddFileFlags(*reduce, flags.file);
  reduce->footer(R"(Example, in which {rank} stands for each replica's rank:
  muster run --workers 3 -- muster all-reduce --op mean in-{rank}.npy -o mean.npy)");
  return reduce;
}

CLI::App* AddBench(CLI::App& app, BenchFlags& flags) {
  CLI::App* bench =
      app.add_subcommand("bench", "Time a collective, and check its results");
  AddOption(*bench, "--workers", "W", flags.workers,
            "Workers to start (default 2)")
      ->check(CLI::Range(1, cluster::kMaxWorkers));
  AddOption(*bench, "--devices", "D", flags.devices,
            "Devices of each, as for muster run (default 1)");
  AddOption(*bench, "--collective", "NAME", flags.collective,
            "all-reduce (default) or all-gather")
      ->check(CLI::IsMember({"all-reduce", "all-gather"}));
  AddOption(*bench, "--sizes", "LIST", flags.sizes,
            "Of each input (default 8,64KiB,1MiB,16MiB,128MiB)");
  AddOption(*bench, "--dtype", "DTYPE", flags.dtype,
            "A name from NumPy or ml_dtypes (default float32)");
  AddOption(*bench, "--op", "OP", flags.op, "The reduction (default sum)");
  AddOption(*bench, "--hint", "HINT", flags.hint,
            "auto (default), ring or nccl");
  AddOption(*bench, "--memory", "KIND", flags.memory,
            "plain (default), or shared with the daemon")
      ->check(CLI::IsMember({"plain", "shared"}));
  AddOption(*bench, "--iterations", "N", flags.iterations,
            "Timed calls of each size (default 10 to 1000)")
      ->check(CLI::Range(1, kMaxCount));
  bench->add_flag("--json", flags.json, "Print JSON instead of a table");
  bench->footer(R"(Examples:
  muster bench --workers 2 --devices 2 --sizes 1KiB,64MiB
  muster run --cluster cluster.yaml --task worker:0 --tls-dir tls -- muster bench

Under `muster run` it is one replica. Otherwise it starts a local cluster.)");
  return bench;
}

CLI::App* AddStatus(CLI::App& app, StatusFlags& flags) {
  CLI::App* status = app.add_subcommand(
      "status", "Show workers and groups, and whom each call waits for");
  CLI::Option* cluster = AddCluster(*status, flags);
  AddOption(*status, "--address", "ADDRESS", flags.address,
            "Any one daemon: HOST:PORT or unix:PATH")
      ->excludes(cluster);
  status->add_flag("--local", flags.local,
                   "Ask only that daemon, or this host's: a health check");
  AddCredentials(*status, flags.security);
  status->add_flag("--json", flags.json, "Print JSON");
  status->add_flag("--watch", flags.watch, "Ask again every second");
  status->add_flag("--stacks", flags.stacks,
                   "Show where each rank's program is");
  status->footer(R"(Examples:
  muster status --stacks
  muster status --cluster cluster.yaml --watch

The default is the cluster of MUSTER_ADDRESS, or else the one that the environment
lists, or else those of your daemons on this host.)");
  return status;
}

CLI::App* AddTrace(CLI::App& app, TraceFlags& flags) {
  CLI::App* trace = app.add_subcommand(
      "trace", "Write all workers' recent calls as a timeline for Perfetto");
  AddOption(*trace, "-o,--output", "FILE", flags.output,
            "The JSON file to write (default stdout)");
  CLI::Option* cluster = AddCluster(*trace, flags.daemons);
  AddOption(*trace, "--address", "ADDRESS", flags.daemons.address,
            "Any one daemon: HOST:PORT or unix:PATH")
      ->excludes(cluster);
  AddCredentials(*trace, flags.daemons.security);
  trace->footer(R"(Example:
  muster trace --cluster cluster.yaml -o trace.json

It finds the daemons as `muster status` does. Open the file at ui.perfetto.dev.)");
  return trace;
}

CLI::App* AddExplain(CLI::App& app, ExplainFlags& flags) {
  CLI::App* explain = app.add_subcommand(
      "explain", "Say what went wrong in a job, from its workers' dumps");
  explain->add_option("DIR", flags.dir, "The job's MUSTER_DUMP_DIR")
      ->required();
  explain->add_flag("--json", flags.json, "Print JSON");
  explain->footer(R"(Example:
  MUSTER_DUMP_DIR=logs torchrun --nproc-per-node 3 train.py
  muster explain logs

For a job on several hosts, copy all their dumps into one folder.)");
  return explain;
}

CLI::App* AddResolve(CLI::App& app, ResolveFlags& flags) {
  CLI::App* resolve = app.add_subcommand(
      "resolve", "Print the cluster, and where it comes from");
  AddCluster(*resolve, flags);
  AddTask(*resolve, flags);
  resolve->add_flag("--json", flags.json, "Print JSON");
  resolve->footer(R"(Examples:
  muster resolve --cluster cluster.yaml --task worker:1
  srun muster resolve --json

The source is the first of: a cluster file, TF_CONFIG, torchrun, DeepSpeed,
Open MPI, Hydra, Slurm and Kubernetes. Nothing touches the network.)");
  return resolve;
}

CLI::App* AddDoctor(CLI::App& app, cluster::ClusterFlags& flags) {
  CLI::App* doctor = app.add_subcommand(
      "doctor", "Check names, ports, daemons, credentials and GPUs");
  AddCluster(*doctor, flags);
  AddTask(*doctor, flags);
  AddCredentials(*doctor, flags.security);
  AddInsecure(*doctor, flags.security);
  doctor->footer(R"(Examples:
  muster doctor --cluster cluster.yaml --task worker:1 --tls-dir tls
  srun --ntasks-per-node=1 muster doctor

Give it what musterd gets on this host. It says how to mend what fails, and
changes nothing.)");
  return doctor;
}

CLI::App* AddCerts(CLI::App& app, CertsFlags& flags) {
  CLI::App* certs = app.add_subcommand(
      "certs", "Make an authority and certificates for mutual TLS");
  certs
      ->add_option("DIR", flags.dir,
                   "Gets the authority, in ca/, unless it has one")
      ->required();
  certs->add_option("NAME", flags.names,
                    "A folder there for each (default cluster)");
  AddOption(*certs, "--days", "N", flags.days,
            "How long the certificates last (default 365)")
      ->check(CLI::Range(1, kAuthorityDays));
  certs->footer(R"(Examples:
  muster certs certs                  # certs/cluster serves every host and client
  muster certs certs node-a node-b    # or a folder for each
  musterd --cluster cluster.yaml --tls-dir certs/cluster

Run it again to renew or add certificates, under the same authority.)");
  return certs;
}

// `word` is the first one after `muster`.
int ReportMistake(const CLI::App& app, const std::string& word,
                  const CLI::ParseError& error) {
  std::vector<std::string> names;
  for (const CLI::App* subcommand : app.get_subcommands(/*filter=*/nullptr)) {
    names.push_back(subcommand->get_name());
  }
  if (std::find(names.begin(), names.end(), word) != names.end()) {
    Say(absl::StrCat(error.what(), ". See `muster ", word, " --help`."));
  } else {
    Say(absl::StrCat("\"", word, "\" is not a subcommand. They are: ",
                     absl::StrJoin(names, ", "), "."));
  }
  return kBadUsage;
}

int Main(int argc, char** argv) {
  CLI::App app("Collectives for jobs that run on several workers.", "muster");
  app.set_version_flag("--version", "muster " MUSTER_VERSION);
  app.require_subcommand(0, 1);
  app.formatter(std::make_shared<PlainHelp>());

  RunFlags run_flags;
  GatherFlags gather_flags;
  ReduceFlags reduce_flags;
  BenchFlags bench_flags;
  StatusFlags status_flags;
  TraceFlags trace_flags;
  ExplainFlags explain_flags;
  ResolveFlags resolve_flags;
  cluster::ClusterFlags doctor_flags;
  CertsFlags certs_flags;
  const CLI::App* run = AddRun(app, run_flags);
  const CLI::App* gather = AddAllGather(app, gather_flags);
  const CLI::App* reduce = AddAllReduce(app, reduce_flags);
  const CLI::App* bench = AddBench(app, bench_flags);
  const CLI::App* status = AddStatus(app, status_flags);
  const CLI::App* trace = AddTrace(app, trace_flags);
  const CLI::App* explain = AddExplain(app, explain_flags);
  const CLI::App* resolve = AddResolve(app, resolve_flags);
  const CLI::App* doctor = AddDoctor(app, doctor_flags);
  const CLI::App* certs = AddCerts(app, certs_flags);
  app.footer("`muster SUBCOMMAND --help` gives options and examples.");

  // CLI11 must not see the command's words: it would take "[a,b]" for a list.
  std::vector<const char*> words(argv, argv + argc);
  int command_at = argc;
  if (argc > 1 && run->check_name(argv[1])) {
    command_at = FindCommand(*run, argc, argv);
    words.resize(command_at);
    if (command_at < argc) words.push_back("COMMAND");
  }
  try {
    app.parse(static_cast<int>(words.size()), words.data());
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const CLI::ParseError& error) {
    return ReportMistake(app, argv[1], error);
  }
  if (command_at < argc) {
    run_flags.command.assign(argv + command_at, argv + argc);
    return Run(run_flags);
  }
  if (gather->parsed()) return AllGather(gather_flags);
  if (reduce->parsed()) return AllReduce(reduce_flags);
  if (bench->parsed()) return Bench(bench_flags);
  if (status->parsed()) return ShowStatus(status_flags);
  if (trace->parsed()) return Trace(trace_flags);
  if (explain->parsed()) return Explain(explain_flags);
  if (resolve->parsed()) return Resolve(resolve_flags);
  if (doctor->parsed()) return Doctor(doctor_flags);
  if (certs->parsed()) return MakeCertificates(certs_flags);
  std::cerr << app.help();
  return kBadUsage;
}

}  // namespace
}  // namespace muster::cli

int main(int argc, char** argv) {
  // Otherwise a pipe or socket could take the place of a closed stream.
  for (int fd = STDIN_FILENO; fd <= STDERR_FILENO; ++fd) {
    if (fcntl(fd, F_GETFD) < 0) open("/dev/null", O_RDWR);
  }
  return muster::cli::Main(argc, argv);
}
