#include "cluster/discovery/launchers.h"

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <initializer_list>
#include <numeric>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cluster/discovery/host_list.h"
#include "cluster/discovery/variable_reader.h"
#include "cluster/host/ancestor.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/stable_hash.h"

namespace muster::cluster {
namespace {

constexpr int kMaxProcesses = kMaxWorkers * kMaxDevicesPerWorker;
// Below the ports that the system hands out, and those of PyTorch.
constexpr int kFirstJobPort = 20000;
constexpr int kJobPorts = 7000;

std::string JoinValues(const Environment& environment,
                       std::initializer_list<const char*> names) {
  std::string text;
  for (const char* name : names) text += environment.Get(name) + "\n";
  return text;
}

// Jobs may share a host, so each has ports of its own, as long as MUSTER_PORT
// does not say otherwise.
int JobPort(VariableReader& reader, absl::string_view job, int offset) {
  const auto place = static_cast<int>(collectives::StableHash(job) % kJobPorts);
  return reader.NumberOr("MUSTER_PORT", 1, Address::kMaxPort,
                         kFirstJobPort + (place + offset) % kJobPorts);
}

Launch ReadRanks(VariableReader& reader, const char* rank, const char* size,
                 const char* local_rank, const char* local_size) {
  Launch launch;
  launch.size = reader.Number(size, 1, kMaxProcesses);
  launch.rank = reader.Number(rank, 0, launch.size - 1);
  launch.local_size =
      reader.Number(local_size, 1, std::min(launch.size, kMaxDevicesPerWorker));
  launch.local_rank = reader.Number(local_rank, 0, launch.local_size - 1);
  // Devices go by local rank, and a launcher's need not rise with its ranks.
  if (launch.on_one_host()) launch.local_rank = launch.rank;
  return launch;
}

// torchrun makes a folder for each process, which is named after its local
// rank.
std::optional<int> LocalRankOfLogFolder(const Environment& environment) {
  const std::filesystem::path folder =
      std::filesystem::path(environment.Get("TORCHELASTIC_ERROR_FILE"))
          .parent_path();
  int local_rank = 0;
  if (!folder.parent_path().filename().string().starts_with("attempt_") ||
      !absl::SimpleAtoi(folder.filename().string(), &local_rank)) {
    return std::nullopt;
  }
  return local_rank;
}

// With --virtual-local-rank, LOCAL_RANK is 0 in every process, and each sees
// one GPU. Nodes may differ in size, so only the first and the last can be sure
// of the true one by counting.
int TrueLocalRank(const Environment& environment, const Launch& launch) {
  const int node =
      environment.GetNumber("GROUP_RANK", 0, kMaxWorkers).value_or(-1);
  const int nodes =
      environment.GetNumber("GROUP_WORLD_SIZE", 1, kMaxWorkers).value_or(-1);
  const std::string gpus = environment.Get("CUDA_VISIBLE_DEVICES");
  int local_rank = 0;
  if (node == 0) {
    local_rank = launch.rank;
  } else if (node == nodes - 1) {
    local_rank = launch.rank - (launch.size - launch.local_size);
  } else if (const std::optional<int> named =
                 LocalRankOfLogFolder(environment)) {
    local_rank = *named;
  } else if (!gpus.empty() && !absl::StrContains(gpus, ',') &&
             nodes * launch.local_size == launch.size) {
    local_rank = launch.rank - node * launch.local_size;
  }
  return local_rank >= 0 && local_rank < launch.local_size ? local_rank : 0;
}

Launch ReadTorchrunRanks(VariableReader& reader) {
  Launch launch =
      ReadRanks(reader, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE");
  if (launch.local_rank == 0) {
    launch.local_rank = TrueLocalRank(reader.environment(), launch);
  }
  // Hosts may spell MASTER_ADDR differently, and count restarts differently.
  const std::string job =
      absl::StrCat(reader.environment().Get("MASTER_PORT"), "-",
                   reader.environment().Get("TORCHELASTIC_RUN_ID"));
  launch.id = ClusterNameFor("torchrun", absl::StripSuffix(job, "-"));
  return launch;
}

Launch ReadDeepSpeedRanks(VariableReader& reader) {
  Launch launch =
      ReadRanks(reader, "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_SIZE");
  launch.id =
      ClusterNameFor("deepspeed", reader.environment().Get("MASTER_PORT"));
  return launch;
}

Launch ReadOpenMpiRanks(VariableReader& reader) {
  Launch launch =
      ReadRanks(reader, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
  launch.id =
      ClusterNameFor("mpirun", reader.environment().Get("PMIX_NAMESPACE"));
  return launch;
}

Launch ReadHydraRanks(VariableReader& reader) {
  Launch launch = ReadRanks(reader, "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
                            "MPI_LOCALNRANKS");
  // A job has one proxy on each host. MPICH puts no id in the environment, but
  // tells each proxy where the job's mpiexec listens.
  const Ancestor proxy = FindAncestor("pmi_proxy");
  launch.host_key =
      absl::StrCat(proxy.pid, " ", reader.environment().Get("PMI_HOSTNAME"));
  std::string job = proxy.ValueOf("--control-port");
  if (job.empty()) job = reader.environment().Get("I_MPI_HYDRA_UUID");
  launch.id = ClusterNameFor("mpiexec", job);
  return launch;
}

// Whether a launcher other than `muster run` has set PyTorch's variables. Batch
// scripts often export some of them by hand.
bool HasPyTorchRanks(const Environment& environment) {
  return environment.Has("RANK") && environment.Has("WORLD_SIZE") &&
         environment.Has("LOCAL_RANK") && !environment.Has("MUSTER_DAEMON_PID");
}

// `job` is the same on every host.
Address ReadFirstWorker(VariableReader& reader, absl::string_view job,
                        bool is_here) {
  const Environment& environment = reader.environment();
  const char* name =
      environment.Has("MUSTER_RESOLVER") ? "MUSTER_RESOLVER" : "MASTER_ADDR";
  const std::string text = environment.Get(name);
  reader.Require(!text.empty(),
                 "the job has several hosts, and nothing says where they meet; "
                 "set MUSTER_RESOLVER to the host of rank 0, for every rank");
  const absl::StatusOr<Address> with_port = Address::Parse(text);
  const bool has_port = std::count(text.begin(), text.end(), ':') == 1 ||
                        absl::StrContains(text, "]:");
  Address address = has_port || with_port.ok()
                        ? reader.Take(name, with_port)
                        : reader.HostAt(name, text, JobPort(reader, job, 0));
  if (is_here && address.IsWildcard()) address.host = "127.0.0.1";
  reader.Require(!address.IsWildcard(), name, " is ", Quoted(text),
                 ", which other hosts cannot dial; name the host of rank 0");
  return address;
}

// For a launcher that lists no hosts. `first_rank` is this host's, if known.
Discovery Meet(VariableReader& reader, Launch launch,
               std::optional<int> first_rank) {
  Discovery found{.spec = {.name = launch.id}};
  const std::string& job = found.spec.name;
  launch.enrolls = !launch.on_one_host();
  const Address first = launch.enrolls
                            ? ReadFirstWorker(reader, job, first_rank == 0)
                            : Address{"127.0.0.1", JobPort(reader, job, 0)};
  found.spec.workers = {{{"worker", 0}, first}};
  if (!launch.enrolls || first_rank == 0) found.spec.task = {"worker", 0};
  if (launch.enrolls && first_rank) {
    launch.enrollment = {
        .cluster = job,
        .size = launch.size,
        .first_rank = *first_rank,
        .local_size = launch.local_size,
        .address = {first.host, *first_rank == 0
                                    ? first.port
                                    : JobPort(reader, job, *first_rank)}};
  }
  found.launch = std::move(launch);
  return found;
}

// For a launcher that gives each node a run of ranks. The variables `node` and
// `nodes` hold this node's place and their number, if they are set.
Discovery MeetInOrder(VariableReader& reader, Launch launch, const char* node,
                      const char* nodes) {
  const int first_rank = launch.rank - launch.local_rank;
  reader.Require(
      first_rank >= 0 && first_rank + launch.local_size <= launch.size, "RANK ",
      launch.rank, " cannot be LOCAL_RANK ", launch.local_rank, " of ",
      launch.local_size, " when WORLD_SIZE is ", launch.size);
  launch.consecutive = true;
  absl::StrAppend(&launch.host_key, first_rank);
  const bool enrolls = !launch.on_one_host();
  Discovery found = Meet(reader, std::move(launch), first_rank);
  if (enrolls && reader.environment().Has(nodes)) {
    const int hosts = reader.Number(nodes, 2, kMaxWorkers);
    for (int index = 1; index < hosts; ++index) {
      found.spec.workers.push_back({{"worker", index}});
    }
    found.spec.task = {"worker", reader.Number(node, 0, hosts - 1)};
  }
  return found;
}

// An mpiexec may deal ranks out to the hosts in turn, so only the first process
// on each can tell which rank is the lowest there.
Discovery MeetInAnyOrder(VariableReader& reader, Launch launch) {
  reader.Require(launch.rank > 0 || launch.local_rank == 0,
                 "rank 0 has the local rank ", launch.local_rank,
                 "; in a job of several hosts it must be the first on its own");
  std::optional<int> first_rank;
  if (launch.local_rank == 0) first_rank = launch.rank;
  return Meet(reader, std::move(launch), first_rank);
}

// The tasks on each of a step's nodes.
std::vector<int> ReadSlurmCounts(VariableReader& reader, size_t nodes) {
  constexpr char kName[] = "SLURM_STEP_TASKS_PER_NODE";
  const Environment& environment = reader.environment();
  std::vector<int> counts(nodes, 1);
  if (environment.Has(kName)) {
    counts = reader.Take(kName, ExpandTaskCounts(environment.Get(kName)));
  }
  reader.Require(counts.size() == nodes, kName, " has counts for ",
                 counts.size(), " nodes, but SLURM_STEP_NODELIST names ",
                 nodes);
  const int sum = std::accumulate(counts.begin(), counts.end(), 0);
  const int size =
      reader.NumberOr("SLURM_STEP_NUM_TASKS", 1, kMaxProcesses, sum);
  reader.Require(size == sum, "SLURM_STEP_NUM_TASKS is ", size, ", but ", kName,
                 " accounts for ", sum);
  return counts;
}

}  // namespace

bool IsTorchrun(const Environment& environment) {
  return environment.Has("LOCAL_WORLD_SIZE") &&
         (environment.Has("TORCHELASTIC_RUN_ID") ||
          HasPyTorchRanks(environment));
}

absl::StatusOr<Discovery> ReadTorchrun(const Environment& environment) {
  VariableReader reader(environment);
  Launch launch = ReadTorchrunRanks(reader);
  launch.host_key =
      JoinValues(environment, {"MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"});
  return reader.Finish(
      MeetInOrder(reader, std::move(launch), "GROUP_RANK", "GROUP_WORLD_SIZE"));
}

bool IsDeepSpeed(const Environment& environment) {
  return environment.Has("LOCAL_SIZE") && HasPyTorchRanks(environment);
}

absl::StatusOr<Discovery> ReadDeepSpeed(const Environment& environment) {
  VariableReader reader(environment);
  Launch launch = ReadDeepSpeedRanks(reader);
  // Nothing need listen at MASTER_PORT, so two jobs may have the same.
  launch.host_key = absl::StrCat(FindAncestor("deepspeed.launcher.launch").pid,
                                 " ", JoinValues(environment, {"MASTER_ADDR"}));
  return reader.Finish(
      MeetInOrder(reader, std::move(launch), "CROSS_RANK", "CROSS_SIZE"));
}

bool IsOpenMpi(const Environment& environment) {
  return environment.Has("OMPI_COMM_WORLD_SIZE");
}

absl::StatusOr<Discovery> ReadOpenMpi(const Environment& environment) {
  VariableReader reader(environment);
  Launch launch = ReadOpenMpiRanks(reader);
  // Where Open MPI's own daemon for this host listens, in versions 4 and 5.
  launch.host_key =
      JoinValues(environment, {"PMIX_SERVER_URI2", "PMIX_SERVER_URI4"});
  return reader.Finish(MeetInAnyOrder(reader, std::move(launch)));
}

bool IsHydra(const Environment& environment) {
  // Other launchers set PMI_SIZE too.
  return environment.Has("PMI_SIZE") && environment.Has("MPI_LOCALNRANKS");
}

absl::StatusOr<Discovery> ReadHydra(const Environment& environment) {
  VariableReader reader(environment);
  return reader.Finish(MeetInAnyOrder(reader, ReadHydraRanks(reader)));
}

bool IsSlurm(const Environment& environment) {
  return environment.Has("SLURM_STEP_NODELIST");
}

absl::StatusOr<Discovery> ReadSlurm(const Environment& environment) {
  constexpr char kList[] = "SLURM_STEP_NODELIST";
  VariableReader reader(environment);
  const std::vector<std::string> hosts =
      reader.Take(kList, ExpandHostList(environment.Get(kList)));
  const std::vector<int> counts = ReadSlurmCounts(reader, hosts.size());
  if (!reader.status().ok()) return reader.status();

  Discovery found;
  std::string job = environment.Get("SLURM_JOB_ID");
  if (environment.Has("SLURM_STEP_ID")) {
    absl::StrAppend(&job, ".", environment.Get("SLURM_STEP_ID"));
  }
  found.spec.name = ClusterNameFor("slurm", job);
  const int port = JobPort(reader, found.spec.name, 0);
  std::set<std::string> seen;
  for (const std::string& host : hosts) {
    const Address address = reader.HostAt(kList, host, port);
    reader.Require(seen.insert(address.host).second, kList, " names ",
                   Quoted(host), " twice");
    found.spec.workers.push_back(
        {{"worker", static_cast<int>(found.spec.workers.size())}, address});
  }

  Launch& launch = found.launch.emplace();
  launch.id = found.spec.name;
  launch.size = std::accumulate(counts.begin(), counts.end(), 0);
  launch.rank = reader.Number("SLURM_PROCID", 0, launch.size - 1);
  // Counting holds only for srun's default distribution, so what srun says of
  // the node comes first.
  int node = 0;
  launch.local_rank = launch.rank;
  while (launch.local_rank >= counts[node]) launch.local_rank -= counts[node++];
  const int counted = node;
  // A heterogeneous step sorts its list, but counts SLURM_NODEID by component.
  const auto named =
      std::find(hosts.begin(), hosts.end(), environment.Get("SLURMD_NODENAME"));
  node = named != hosts.end()
             ? static_cast<int>(named - hosts.begin())
             : reader.NumberOr("SLURM_NODEID", 0,
                               static_cast<int>(hosts.size()) - 1, counted);
  launch.local_size = counts[node];
  if (node != counted || environment.Has("SLURM_LOCALID")) {
    launch.local_rank = reader.Number("SLURM_LOCALID", 0, counts[node] - 1);
  }
  launch.host_key = absl::StrCat(node);
  found.spec.task = {"worker", node};
  return reader.Finish(std::move(found));
}

std::optional<Launch> FindLaunch(const Environment& environment) {
  for (const auto& [is_there, read] :
       {std::pair(&IsTorchrun, &ReadTorchrunRanks),
        std::pair(&IsDeepSpeed, &ReadDeepSpeedRanks),
        std::pair(&IsOpenMpi, &ReadOpenMpiRanks),
        std::pair(&IsHydra, &ReadHydraRanks)}) {
    if (!is_there(environment)) continue;
    VariableReader reader(environment);
    Launch launch = read(reader);
    if (!reader.status().ok()) return std::nullopt;
    return launch;
  }
  if (!IsSlurm(environment)) return std::nullopt;
  return ReadSlurm(environment).value_or(Discovery()).launch;
}

}  // namespace muster::cluster
