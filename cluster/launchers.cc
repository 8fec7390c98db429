#include "cluster/launchers.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <numeric>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "cluster/diagnostic.h"
#include "cluster/host_list.h"
#include "cluster/stable_hash.h"

namespace muster::cluster {
namespace {

constexpr int kMaxProcesses = kMaxWorkers * kMaxDevicesPerWorker;
// Below the ports that the system hands out, and those of PyTorch.
constexpr int kFirstJobPort = 20000;
constexpr int kJobPorts = 7000;

// Reads variable after variable and keeps the first error, after which it
// returns values that are harmless.
class Reader {
 public:
  explicit Reader(const Environment& environment) : environment_(environment) {}

  int Number(const char* name, int least, int most) {
    const absl::StatusOr<int> number =
        environment_.GetNumber(name, least, most);
    status_.Update(number.status());
    return number.value_or(least);
  }
  int NumberOr(const char* name, int least, int most, int otherwise) {
    return environment_.Has(name) ? Number(name, least, most) : otherwise;
  }

  std::string Joined(std::initializer_list<const char*> names) const {
    std::string text;
    for (const char* name : names) text += environment_.Get(name) + "\n";
    return text;
  }

  // Jobs may share a host, so each has ports of its own, as long as MUSTER_PORT
  // does not say otherwise.
  int JobPort(absl::string_view job, int offset) {
    const auto place = static_cast<int>(StableHash(job) % kJobPorts);
    return NumberOr("MUSTER_PORT", 1, Address::kMaxPort,
                    kFirstJobPort + (place + offset) % kJobPorts);
  }

  // `host` comes from the variable `name`, and may be a bare IPv6 address.
  Address HostAt(const char* name, const std::string& host, int port) {
    const bool bare = absl::StrContains(host, ':') && host.front() != '[';
    return Take(name, Address::Parse(absl::StrCat(bare ? "[" : "", host,
                                                  bare ? "]:" : ":", port)));
  }

  template <typename T>
  T Take(const char* name, absl::StatusOr<T> value) {
    if (value.ok()) return *std::move(value);
    status_.Update(Location{name}.Prefix(value.status()));
    return {};
  }

  template <typename... Parts>
  void Require(bool condition, const Parts&... complaint) {
    if (condition) return;
    status_.Update(absl::InvalidArgumentError(absl::StrCat(complaint...)));
  }

  const Environment& environment() const { return environment_; }
  const absl::Status& status() const { return status_; }
  absl::StatusOr<Discovery> Finish(Discovery found) const {
    if (!status_.ok()) return status_;
    return found;
  }

 private:
  const Environment& environment_;
  absl::Status status_;
};

// A cluster's name, from what a launcher calls the job.
std::string NameFrom(absl::string_view launcher, absl::string_view job) {
  constexpr size_t kMostBytes = 100;
  std::string name(job.substr(0, kMostBytes));
  std::replace_if(
      name.begin(), name.end(), [](char c) { return !absl::ascii_isgraph(c); },
      '-');
  return absl::StrCat(launcher, name.empty() ? "" : "-", name);
}

Launch ReadRanks(Reader& reader, const char* rank, const char* size,
                 const char* local_rank, const char* local_size) {
  Launch launch;
  launch.size = reader.Number(size, 1, kMaxProcesses);
  launch.rank = reader.Number(rank, 0, launch.size - 1);
  launch.local_size =
      reader.Number(local_size, 1, std::min(launch.size, kMaxDevicesPerWorker));
  launch.local_rank = reader.Number(
      local_rank, 0, std::min(launch.local_size - 1, launch.rank));
  return launch;
}

Launch ReadTorchrunRanks(Reader& reader) {
  return ReadRanks(reader, "RANK", "WORLD_SIZE", "LOCAL_RANK",
                   "LOCAL_WORLD_SIZE");
}

Launch ReadOpenMpiRanks(Reader& reader) {
  return ReadRanks(reader, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                   "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE");
}

// `job` is the same on every host.
Address ReadFirstWorker(Reader& reader, absl::string_view job) {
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
                        : reader.HostAt(name, text, reader.JobPort(job, 0));
  reader.Require(!address.IsWildcard(), name, " is ", Quoted(text),
                 ", which other hosts cannot dial; name the host of rank 0");
  return address;
}

// For a launcher that lists no hosts. `first_rank` is this host's, if known.
Discovery Meet(Reader& reader, std::string name, Launch launch,
               std::optional<int> first_rank) {
  Discovery found{.spec = {.name = std::move(name)}};
  const std::string& job = found.spec.name;
  launch.enrolls = !launch.on_one_host();
  const Address first = launch.enrolls
                            ? ReadFirstWorker(reader, job)
                            : Address{"127.0.0.1", reader.JobPort(job, 0)};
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
                                    : reader.JobPort(job, *first_rank)}};
  }
  found.launch = std::move(launch);
  return found;
}

// The tasks on each of a step's nodes.
std::vector<int> ReadSlurmCounts(Reader& reader, size_t nodes) {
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
  // `muster run` sets the same variables.
  return environment.Has("LOCAL_WORLD_SIZE") &&
         (environment.Has("TORCHELASTIC_RUN_ID") ||
          !environment.Has("MUSTER_DAEMON_PID"));
}

absl::StatusOr<Discovery> ReadTorchrun(const Environment& environment) {
  Reader reader(environment);
  Launch launch = ReadTorchrunRanks(reader);
  const int first_rank = launch.rank - launch.local_rank;
  reader.Require(first_rank + launch.local_size <= launch.size, "RANK ",
                 launch.rank, " cannot be LOCAL_RANK ", launch.local_rank,
                 " of ", launch.local_size, " when WORLD_SIZE is ",
                 launch.size);
  launch.consecutive = true;
  launch.host_key = absl::StrCat(
      first_rank, reader.Joined({"MASTER_ADDR", "TORCHELASTIC_RESTART_COUNT"}));
  // Hosts may spell MASTER_ADDR differently, and count restarts differently.
  const std::string job = absl::StrCat(environment.Get("MASTER_PORT"), "-",
                                       environment.Get("TORCHELASTIC_RUN_ID"));
  Discovery found =
      Meet(reader, NameFrom("torchrun", absl::StripSuffix(job, "-")), launch,
           first_rank);
  if (found.launch->enrolls && environment.Has("GROUP_WORLD_SIZE")) {
    const int hosts = reader.Number("GROUP_WORLD_SIZE", 2, kMaxWorkers);
    for (int index = 1; index < hosts; ++index) {
      found.spec.workers.push_back({{"worker", index}});
    }
    found.spec.task = {"worker", reader.Number("GROUP_RANK", 0, hosts - 1)};
  }
  return reader.Finish(std::move(found));
}

bool IsOpenMpi(const Environment& environment) {
  return environment.Has("OMPI_COMM_WORLD_SIZE");
}

absl::StatusOr<Discovery> ReadOpenMpi(const Environment& environment) {
  Reader reader(environment);
  Launch launch = ReadOpenMpiRanks(reader);
  // Where Open MPI's own daemon for this host listens, in versions 4 and 5.
  launch.host_key = reader.Joined({"PMIX_SERVER_URI2", "PMIX_SERVER_URI4"});
  // Ranks may be dealt out to the hosts in turn, so most cannot tell which is
  // the lowest on theirs.
  std::optional<int> first_rank;
  if (launch.local_rank == 0) first_rank = launch.rank;
  if (launch.local_rank == launch.rank) first_rank = 0;
  return reader.Finish(
      Meet(reader, NameFrom("mpirun", environment.Get("PMIX_NAMESPACE")),
           launch, first_rank));
}

bool IsSlurm(const Environment& environment) {
  return environment.Has("SLURM_STEP_NODELIST");
}

absl::StatusOr<Discovery> ReadSlurm(const Environment& environment) {
  constexpr char kList[] = "SLURM_STEP_NODELIST";
  Reader reader(environment);
  const std::vector<std::string> hosts =
      reader.Take(kList, ExpandHostList(environment.Get(kList)));
  const std::vector<int> counts = ReadSlurmCounts(reader, hosts.size());
  if (!reader.status().ok()) return reader.status();

  Discovery found;
  std::string job = environment.Get("SLURM_JOB_ID");
  if (environment.Has("SLURM_STEP_ID")) {
    absl::StrAppend(&job, ".", environment.Get("SLURM_STEP_ID"));
  }
  found.spec.name = NameFrom("slurm", job);
  const int port = reader.JobPort(found.spec.name, 0);
  std::set<std::string> seen;
  for (const std::string& host : hosts) {
    const Address address = reader.HostAt(kList, host, port);
    reader.Require(seen.insert(address.host).second, kList, " names ",
                   Quoted(host), " twice");
    found.spec.workers.push_back(
        {{"worker", static_cast<int>(found.spec.workers.size())}, address});
  }

  Launch& launch = found.launch.emplace();
  launch.size = std::accumulate(counts.begin(), counts.end(), 0);
  launch.rank = reader.Number("SLURM_PROCID", 0, launch.size - 1);
  // Counting holds only for srun's default distribution, so what srun says of
  // the node comes first.
  int node = 0;
  launch.local_rank = launch.rank;
  while (launch.local_rank >= counts[node]) launch.local_rank -= counts[node++];
  const int counted = node;
  node = reader.NumberOr("SLURM_NODEID", 0, static_cast<int>(hosts.size()) - 1,
                         counted);
  launch.local_size = counts[node];
  if (node != counted || environment.Has("SLURM_LOCALID")) {
    launch.local_rank = reader.Number("SLURM_LOCALID", 0, counts[node] - 1);
  }
  launch.host_key = absl::StrCat(node);
  found.spec.task = {"worker", node};
  return reader.Finish(std::move(found));
}

std::optional<Launch> FindLaunch(const Environment& environment) {
  if (IsTorchrun(environment) || IsOpenMpi(environment)) {
    Reader reader(environment);
    Launch launch = IsTorchrun(environment) ? ReadTorchrunRanks(reader)
                                            : ReadOpenMpiRanks(reader);
    if (!reader.status().ok()) return std::nullopt;
    return launch;
  }
  if (!IsSlurm(environment)) return std::nullopt;
  return ReadSlurm(environment).value_or(Discovery()).launch;
}

bool IsKubernetes(const Environment& environment) {
  return environment.Has("KUBERNETES_SERVICE_HOST") &&
         (environment.Has("MUSTER_WORKERS") ||
          environment.Has("JOB_COMPLETION_INDEX"));
}

absl::StatusOr<Discovery> ReadKubernetes(const Environment& environment) {
  Reader reader(environment);
  reader.Require(environment.Has("MUSTER_WORKERS"),
                 "Kubernetes does not tell a pod how many there are; set "
                 "MUSTER_WORKERS to the Job's completions");
  const int size = reader.Number("MUSTER_WORKERS", 1, kMaxWorkers);

  std::string pod = environment.Get("HOSTNAME");
  if (pod.empty()) pod = environment.host_name();
  pod = pod.substr(0, pod.find('.'));
  const size_t dash = pod.rfind('-');
  const std::string set = pod.substr(0, dash);
  int index = 0;
  reader.Require(
      dash != pod.npos && absl::SimpleAtoi(pod.substr(dash + 1), &index) &&
          pod == absl::StrCat(set, "-", index),
      "the host name ", Quoted(pod),
      " does not end in an index, as those of a StatefulSet or an Indexed Job "
      "do; with hostNetwork, set HOSTNAME to the pod's name");
  reader.Require(index < size, "the pod ", Quoted(pod),
                 " is no worker, since MUSTER_WORKERS is ", size);
  reader.Require(
      reader.NumberOr("JOB_COMPLETION_INDEX", 0, size - 1, index) == index,
      "JOB_COMPLETION_INDEX is not the index in the host name ", Quoted(pod));

  const bool named = environment.Has("MUSTER_SERVICE");
  const std::string service = named ? environment.Get("MUSTER_SERVICE") : set;
  const int port =
      reader.NumberOr("MUSTER_PORT", 1, Address::kMaxPort, kDefaultPort);
  Discovery found{.spec = {.name = NameFrom("kubernetes", set),
                           .task = Task{"worker", index}}};
  for (int worker = 0; worker < size && reader.status().ok(); ++worker) {
    found.spec.workers.push_back(
        {{"worker", worker},
         reader.HostAt(named ? "MUSTER_SERVICE" : "HOSTNAME",
                       absl::StrCat(set, "-", worker, ".", service), port)});
  }
  return reader.Finish(std::move(found));
}

}  // namespace muster::cluster
