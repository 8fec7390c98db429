// The `muster` command. CLI11 is slow to compile, so this file only parses.

#include <fcntl.h>
#include <unistd.h>

#include <CLI/CLI.hpp>
#include <iostream>
#include <string>

#include "client/cli/commands.h"
#include "cluster/spec.h"

namespace muster::cli {
namespace {

constexpr int kMaxCount = 1'000'000;

CLI::App* AddRun(CLI::App& app, RunFlags& flags) {
  CLI::App* run = app.add_subcommand(
      "run", "Start daemons, and a copy of a command for each device");
  CLI::Option* cluster =
      run->add_option("--cluster", flags.cluster,
                      "Start only this host's worker of a cluster file")
          ->type_name("FILE");
  run->add_option("--task", flags.task, "That worker, such as worker:1")
      ->needs(cluster);
  run->add_option("--listen", flags.listen,
                  "Where it listens, if not at its address in the file")
      ->type_name("HOST:PORT")
      ->needs(cluster);
  run->add_flag("--insecure", flags.insecure, "Let it listen beyond loopback")
      ->needs(cluster);
  run->add_option("--workers", flags.workers,
                  "Workers to start on this host (default 1)")
      ->check(CLI::Range(1, cluster::kMaxWorkers))
      ->excludes(cluster);
  run->add_option("--devices", flags.devices,
                  "Devices of each worker: N or cpu:0,cpu:1 (default 1, or as "
                  "the file says)");
  run->add_flag("--keep-going", flags.keep_going,
                "Leave the others running when a replica fails");
  run->add_option("--max-restarts", flags.max_restarts,
                  "Restart each failed replica or daemon this many times")
      ->check(CLI::Range(0, kMaxCount));
  run->add_option("COMMAND", flags.command,
                  "The program and its arguments, in which {rank} is replaced")
      ->required();
  run->positionals_at_end();
  run->footer(R"(Examples:
  muster run --workers 2 --devices 2 -- python train.py
  muster run --workers 3 --max-restarts 1 -- ./train --log log-{rank}.txt
  muster run --cluster cluster.yaml --task worker:1 --insecure -- ./train

Each copy gets MUSTER_ADDRESS, MUSTER_DEVICE, RANK, WORLD_SIZE, LOCAL_RANK,
LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT. The exit status is that of the
first one to fail.)");
  return run;
}

void AddFileFlags(CLI::App& command, FileFlags& flags) {
  command.add_option("IN", flags.input, "This replica's .npy file")->required();
  command.add_option("-o,--output", flags.output, "The .npy file to write")
      ->type_name("OUT")
      ->required();
  command.add_option("--hint", flags.hint, "auto (default), ring or nccl");
  command.add_option("--name", flags.name,
                     "A name for the call, the same on every replica");
  command.add_option("--key", flags.key, "An explicit instance key");
  command.add_option("--timeout", flags.timeout,
                     "30s, 2m or seconds (default MUSTER_TIMEOUT, or 10m)");
  command.add_option("--address", flags.address,
                     "The daemon: HOST:PORT or unix:PATH (default "
                     "MUSTER_ADDRESS, or a group of one)");
  command.add_option("--device", flags.device,
                     "Such as cpu:1 (default MUSTER_DEVICE, or any free one)");
}

CLI::App* AddAllGather(CLI::App& app, GatherFlags& flags) {
  CLI::App* gather = app.add_subcommand(
      "all-gather", "Join the replicas' .npy files along an axis");
  gather->add_option("--axis", flags.axis,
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
  reduce->add_option("--op", flags.op,
                     "sum (default), mean, prod, min, max, and, or, xor");
  AddFileFlags(*reduce, flags.file);
  reduce->footer(R"(Example, in which {rank} stands for each replica's rank:
  muster run --workers 3 -- muster all-reduce --op mean in-{rank}.npy -o mean.npy)");
  return reduce;
}

CLI::App* AddBench(CLI::App& app, BenchFlags& flags) {
  CLI::App* bench =
      app.add_subcommand("bench", "Time a collective, and check its results");
  bench->add_option("--workers", flags.workers, "Workers to start (default 2)")
      ->check(CLI::Range(1, cluster::kMaxWorkers));
  bench->add_option("--devices", flags.devices,
                    "Devices of each worker (default 1)");
  bench->add_option("--collective", flags.collective)
      ->check(CLI::IsMember({"all-reduce", "all-gather"}))
      ->capture_default_str();
  bench->add_option("--sizes", flags.sizes, "Bytes of each replica's input")
      ->capture_default_str();
  bench->add_option("--dtype", flags.dtype, "As NumPy names it, or bfloat16")
      ->capture_default_str();
  bench->add_option("--op", flags.op, "The reduction")->capture_default_str();
  bench->add_option("--hint", flags.hint, "auto, ring or nccl")
      ->capture_default_str();
  bench
      ->add_option("--memory", flags.memory,
                   "The replica's own, or shared with its daemon")
      ->check(CLI::IsMember({"plain", "shared"}))
      ->capture_default_str();
  bench
      ->add_option("--iterations", flags.iterations,
                   "Timed calls of each size (default 10 to 1000, by size)")
      ->check(CLI::Range(1, kMaxCount));
  bench->add_flag("--json", flags.json, "Print JSON instead of a table");
  bench->footer(R"(Examples:
  muster bench --workers 2 --devices 2 --sizes 1KiB,64MiB
  muster run --cluster cluster.yaml --task worker:0 --insecure -- muster bench

Under `muster run` it is one replica. Otherwise it starts a local cluster.)");
  return bench;
}

CLI::App* AddStatus(CLI::App& app, StatusFlags& flags) {
  CLI::App* status = app.add_subcommand(
      "status", "Show workers and groups, and whom each call waits for");
  CLI::Option* cluster =
      status->add_option("--cluster", flags.cluster, "A cluster file")
          ->type_name("FILE");
  status
      ->add_option("--address", flags.address,
                   "Any one daemon: HOST:PORT or unix:PATH")
      ->excludes(cluster);
  status->add_flag("--json", flags.json, "Print JSON");
  status->add_flag("--watch", flags.watch, "Ask again every second");
  status->footer(R"(Examples:
  muster status
  muster status --cluster cluster.yaml --watch

The default is the cluster of MUSTER_ADDRESS or, without that, those of your
daemons on this host.)");
  return status;
}

int Main(int argc, char** argv) {
  CLI::App app("Collectives for jobs that run on several workers.", "muster");
  app.set_version_flag("--version", "muster " MUSTER_VERSION);
  app.require_subcommand(0, 1);

  RunFlags run_flags;
  GatherFlags gather_flags;
  ReduceFlags reduce_flags;
  BenchFlags bench_flags;
  StatusFlags status_flags;
  const CLI::App* run = AddRun(app, run_flags);
  const CLI::App* gather = AddAllGather(app, gather_flags);
  const CLI::App* reduce = AddAllReduce(app, reduce_flags);
  const CLI::App* bench = AddBench(app, bench_flags);
  const CLI::App* status = AddStatus(app, status_flags);
  app.footer("`muster SUBCOMMAND --help` gives options and examples.");

  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kBadUsage;
  }
  if (run->parsed()) return Run(run_flags);
  if (gather->parsed()) return AllGather(gather_flags);
  if (reduce->parsed()) return AllReduce(reduce_flags);
  if (bench->parsed()) return Bench(bench_flags);
  if (status->parsed()) return ShowStatus(status_flags);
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
