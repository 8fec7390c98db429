#include "cluster/discovery/discovery.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "cluster/discovery/host_list.h"
#include "cluster/discovery/job_size.h"
#include "cluster/discovery/kubernetes.h"
#include "cluster/discovery/launchers.h"
#include "cluster/resolver/registry.h"
#include "proto/shm/unique_fd.h"

namespace muster::cluster {
namespace {

using ::testing::HasSubstr;
using Rows = std::initializer_list<std::pair<std::string, std::string>>;

// In these, a later variable takes the place of an earlier one.
constexpr char kSlurm[] =
    "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NODELIST=n[1-3] "
    "SLURM_STEP_TASKS_PER_NODE=2(x2),1 SLURM_STEP_NUM_TASKS=5 SLURM_PROCID=3 "
    "SLURM_NODEID=1 SLURM_LOCALID=1 MUSTER_PORT=9 ";
constexpr char kTorchrun[] =
    "RANK=3 WORLD_SIZE=6 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 GROUP_RANK=1 "
    "GROUP_WORLD_SIZE=3 MASTER_ADDR=head MASTER_PORT=29500 "
    "TORCHELASTIC_RUN_ID=none MUSTER_PORT=9 ";
constexpr char kOpenMpi[] =
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 "
    "OMPI_COMM_WORLD_LOCAL_RANK=0 OMPI_COMM_WORLD_LOCAL_SIZE=2 "
    "PMIX_NAMESPACE=88 MUSTER_RESOLVER=head MUSTER_PORT=9 ";
constexpr char kDeepSpeed[] =
    "RANK=3 WORLD_SIZE=6 LOCAL_RANK=1 LOCAL_SIZE=2 CROSS_RANK=1 CROSS_SIZE=3 "
    "MASTER_ADDR=head MASTER_PORT=29500 MUSTER_PORT=9 ";
constexpr char kHydra[] =
    "PMI_RANK=1 PMI_SIZE=4 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2 "
    "MUSTER_RESOLVER=head MUSTER_PORT=9 ";
constexpr char kPod[] =
    "KUBERNETES_SERVICE_HOST=x MUSTER_WORKERS=2 HOSTNAME=my-job-1 ";
constexpr char kTf[] =
    R"(TF_CONFIG={"cluster":{"worker":["b:1"],"chief":["a:1"]},"task":{"type":"worker","index":"0"}} )";

template <typename... Parts>
Environment EnvironmentOf(const Parts&... parts) {
  Environment environment({}, "b.example.org");
  const std::string text = absl::StrCat(parts...);
  for (const absl::string_view word :
       absl::StrSplit(text, ' ', absl::SkipEmpty())) {
    const std::pair<std::string, std::string> variable =
        absl::StrSplit(word, absl::MaxSplits('=', 1));
    environment.Set(variable.first, variable.second);
  }
  return environment;
}

// "Slurm: n1:9 *n2:9 with 2", where the star marks this process's worker.
template <typename... Parts>
std::string Found(const Parts&... parts) {
  const Environment environment = EnvironmentOf(parts...);
  const absl::StatusOr<Discovery> found = Discover(environment);
  if (!found.ok()) return std::string(found.status().message());
  const int self = found->launch && !found->spec.task
                       ? -1
                       : found->FindSelf(environment).value_or(-1);
  std::string text = found->source + ":";
  for (int index = 0; index < std::ssize(found->spec.workers); ++index) {
    const Address& address = found->spec.workers[index].address;
    absl::StrAppend(&text, index == self ? " *" : " ",
                    address.host.empty() ? "?" : address.ToString());
  }
  return absl::StrCat(text, " with ", found->spec.devices.size(), ".");
}

void ExpectFound(absl::string_view base, Rows rows) {
  for (const auto& [changes, expected] : rows) {
    EXPECT_THAT(Found(base, changes), HasSubstr(expected)) << changes;
  }
}

// A cluster file that can be read once.
class PipedFile {
 public:
  explicit PipedFile(absl::string_view text) {
    int ends[2];
    EXPECT_EQ(pipe(ends), 0);
    reader_ = proto::UniqueFd(ends[0]);
    const proto::UniqueFd writer(ends[1]);
    EXPECT_EQ(write(ends[1], text.data(), text.size()), std::ssize(text));
  }

  std::string variable() const {
    return absl::StrCat("MUSTER_CLUSTER=/dev/fd/", reader_.get(), " ");
  }

 private:
  proto::UniqueFd reader_;
};

std::string Hosts(const std::string& list) {
  const auto hosts = ExpandHostList(list);
  return hosts.ok() ? absl::StrJoin(*hosts, " ")
                    : std::string(hosts.status().message());
}

TEST(HostList, ExpandsAsSlurmDoes) {
  for (const auto& [list, hosts] :
       Rows{{"node[1,2]", "node1 node2"},
            {"c12a-s7,c13a-s11", "c12a-s7 c13a-s11"},
            {"n[008-011,013]", "n008 n009 n010 n011 n013"},
            {"n[9-11]", "n9 n10 n11"},
            {"n[099-101]", "n099 n100 n101"},
            {"r[1-2]n[01-02]", "r1n01 r1n02 r2n01 r2n02"},
            {"a[1-2]b[1-2]c[1-2],d[1]",
             "a1b1c1 a1b1c2 a2b1c1 a2b1c2 a1b2c1 a1b2c2 a2b2c1 a2b2c2 d1"},
            {"g[08-10,12],h3", "g08 g09 g10 g12 h3"},
            {"n[3,1]-ib.x, [7-8]\n", "n3-ib.x n1-ib.x 7 8"}}) {
    EXPECT_EQ(Hosts(list), hosts);
  }
  EXPECT_EQ(ExpandHostList("r[1-32]n[1-32]")->size(), size_t{kMaxWorkers});
  EXPECT_EQ(ExpandTaskCounts("4(x2),1").value(), (std::vector{4, 4, 1}));
}

TEST(HostList, ExplainsMistakesAndHoldsItsLimits) {
  std::string many_brackets;
  for (int i = 0; i < 100'000; ++i) many_brackets += "[1]";
  for (const auto& [list, error] :
       Rows{{"n[3-1]", "\"3-1\", which runs backwards"},
            {"n[1-2", "bracket without its partner"},
            {"n1]", "bracket without its partner"},
            {"n[1[2]]", "bracket without its partner"},
            {"n[]", "where a number or a range"},
            {"n[a-c]", "where a number or a range"},
            {"n[1-]", "where a number or a range"},
            {"n[1-99999999999999999999]", "where a number or a range"},
            {",", "names no host"},
            {"n[0-1024]", "more than 1024 hosts"},
            {"n[1-999999999999999999]", "more than 1024 hosts"},
            {"a[1-1000]b[1-1000]c[1-1000]", "more than 1024 hosts"},
            {"a[1-1000],b[1-1000]", "more than 1024 hosts"},
            {many_brackets, "more than 253 characters"}}) {
    EXPECT_THAT(Hosts(list), HasSubstr(error));
  }
  for (const char* list :
       {"", "0", "2(x0)", "2(x", "2(3)", "257", "1(x1025)", "-1", "1,,1"}) {
    EXPECT_FALSE(ExpandTaskCounts(list).ok()) << list;
  }
}

TEST(Discovery, TakesTheSourcesInOrder) {
  const PipedFile file("cluster: {worker: f:1}");
  std::string variables;
  EXPECT_EQ(Found(variables), "default: *127.0.0.1:7070 with 1.");
  size_t earlier = 0;
  for (const auto& [more, source] : Rows{{kPod, "Kubernetes"},
                                         {kSlurm, "Slurm"},
                                         {kHydra, "Hydra"},
                                         {kOpenMpi, "Open MPI"},
                                         {kDeepSpeed, "DeepSpeed"},
                                         {kTorchrun, "torchrun"},
                                         {kTf, "TF_CONFIG"},
                                         {file.variable(), "/dev/fd/"}}) {
    const Discovery found = Discover(EnvironmentOf(variables += more)).value();
    EXPECT_THAT(found.source, testing::StartsWith(source));
    EXPECT_EQ(found.overruled.size(), earlier++);
  }
}

TEST(Discovery, ReadsTfConfig) {
  ExpectFound(
      kTf,
      {{"", "TF_CONFIG: a:1 *b:1 with 1."},
       {"MUSTER_TASK=chief MUSTER_DEVICES=3", "*a:1 b:1 with 3."},
       {"MUSTER_DEVICES=many", "MUSTER_DEVICES: "},
       {"TF_CONFIG={}", "default:"},
       {R"(TF_CONFIG={"environment":"cloud"})", "default:"},
       {R"(TF_CONFIG={"environment":"cloud","cluster":{},"task":{}})",
        "default:"},
       {R"(TF_CONFIG={"cluster":null,"task":{"trial":"1","type":null},"devices":null})",
        "default:"},
       {R"(TF_CONFIG={"cluster":{"worker":[]}})", "lists 0 workers"},
       {R"(TF_CONFIG={"cluster":{},"task":{"tpye":"worker"}})",
        "TF_CONFIG:1: "},
       {R"(TF_CONFIG={"cluster":{},"task":"worker:1"})", "lists 0 workers"},
       {R"(TF_CONFIG={"task":{"type":"worker","index":1}})", "no \"cluster\""},
       {R"(TF_CONFIG={"sparseCluster":{}})", "TF_CONFIG:1: sparseCluster"},
       {R"(TF_CONFIG={"cluster":)", "TF_CONFIG:1: "},
       // This host is b.example.org.
       {R"(TF_CONFIG={"cluster":{"worker":["bb:1","b:1"]}})", "bb:1 *b:1 "},
       {R"(TF_CONFIG={"cluster":{"worker":["b:2","b:1"]}})", ": b:2 b:1 "},
       {R"(TF_CONFIG={"cluster":{"worker":["b:1"]},"task":"evaluator:0"})",
        ": b:1 "}});
}

TEST(Discovery, ReadsSlurm) {
  ExpectFound(
      kSlurm,
      {{"", "Slurm: n1:9 *n2:9 n3:9 with 2."},
       {"SLURM_PROCID=3 SLURM_NODEID=0", "*n1:9 n2:9 n3:9 with 2."},  // Cyclic.
       {"SLURM_PROCID=4 SLURM_NODEID= SLURM_LOCALID=", "*n3:9 with 1."},
       // A heterogeneous step, whose first component is on n2.
       {"SLURM_PROCID=1 SLURM_NODEID=0 SLURMD_NODENAME=n2",
        "n1:9 *n2:9 n3:9 with 2."},
       {"SLURM_PROCID=0 SLURM_NODEID=0 SLURM_LOCALID=0 SLURMD_NODENAME=n3",
        "*n3:9 with 1."},
       {"LOCAL_WORLD_SIZE=8", "Slurm: n1:9 *n2:9 n3:9 with 2."},
       {"LOCAL_WORLD_SIZE=2 WORLD_SIZE=5 RANK=3", "Slurm: "},
       {"SLURM_STEP_NODELIST= SLURM_JOB_NODELIST=n[1-3]", "default:"},
       {"SLURM_STEP_NODELIST=n[3-1]", "Slurm: SLURM_STEP_NODELIST: "},
       {"SLURM_STEP_NODELIST=n[1-2]", "counts for 3 nodes"},
       {"SLURM_STEP_NODELIST=a,b,A", "\"A\" twice"},
       {"SLURM_STEP_NODELIST=a,b,c/d", "invalid host name"},
       {"SLURM_STEP_NUM_TASKS=6", "accounts for 5"},
       {"SLURM_NODEID=3", "SLURM_NODEID must be a whole number from 0 to 2"},
       {"SLURM_NODEID=2", "SLURM_LOCALID must be"},
       {"SLURM_PROCID=", "SLURM_PROCID must be"},
       {"MUSTER_PORT=http", "MUSTER_PORT must be"}});
}

TEST(Discovery, GivesEachJobAPortThatAllItsHostsAgreeOn) {
  const auto port = [](const char* base, const char* changes) {
    return Discover(EnvironmentOf(base, "MUSTER_PORT= ", changes))
        ->spec.workers[0]
        .address.port;
  };
  EXPECT_EQ(port(kSlurm, ""), port(kSlurm, "SLURM_NODEID=0"));
  EXPECT_NE(port(kSlurm, ""), port(kSlurm, "SLURM_STEP_ID=1"));
  EXPECT_NE(port(kSlurm, ""), port(kSlurm, "SLURM_JOB_ID=8"));
  EXPECT_EQ(port(kTorchrun, ""),
            port(kTorchrun, "MASTER_ADDR=head.x TORCHELASTIC_RESTART_COUNT=1"));
  EXPECT_NE(port(kTorchrun, ""), port(kTorchrun, "MASTER_PORT=29501"));
  EXPECT_NE(port(kOpenMpi, ""), port(kOpenMpi, "PMIX_NAMESPACE=89"));
}

TEST(Discovery, ReadsTorchrunAndOpenMpi) {
  ExpectFound(
      kTorchrun,
      {{"", "torchrun: head:9 *? ? with 2."},
       {"MASTER_ADDR=fd00::1", "[fd00::1]:9 "},
       {"MUSTER_RESOLVER=other:5", "other:5 "},
       {"RANK=1 WORLD_SIZE=2", "torchrun: *127.0.0.1:9 with 2."},
       {"TORCHELASTIC_RUN_ID= MUSTER_DAEMON_PID=1", "default:"},
       {"RANK=6", "RANK must be a whole number from 0 to 5, but is \"6\""},
       {"RANK=5 LOCAL_RANK=0", "cannot be LOCAL_RANK 0"},
       {"MASTER_ADDR=0.0.0.0", "cannot dial"},
       {"MUSTER_RESOLVER=head:x", "MUSTER_RESOLVER: address"}});
  ExpectFound(kOpenMpi, {{"", "Open MPI: head:9 with 2."},
                         {"OMPI_COMM_WORLD_RANK=0", "*head:9 "},
                         {"MUSTER_RESOLVER=", "set MUSTER_RESOLVER"},
                         {"OMPI_COMM_WORLD_LOCAL_SIZE=", "is not set"}});
  EXPECT_TRUE(Discover(EnvironmentOf(kTorchrun))->launch->enrollment ==
              (Enrollment{"torchrun-29500-none", 6, 2, 2, {"head", 9}}));
  // Rank 3 shares a host with rank 2 or, with --map-by node, rank 1.
  EXPECT_FALSE(Discover(EnvironmentOf(kOpenMpi,
                                      "OMPI_COMM_WORLD_RANK=3 "
                                      "OMPI_COMM_WORLD_LOCAL_RANK=1"))
                   ->launch->enrollment);
}

TEST(Discovery, ReadsDeepSpeedAndHydra) {
  ExpectFound(kDeepSpeed,
              {{"", "DeepSpeed: head:9 *? ? with 2."},
               {"RANK=1 WORLD_SIZE=2", "DeepSpeed: *127.0.0.1:9 with 2."},
               {"RANK=0", "RANK 0 cannot be LOCAL_RANK 1"},
               {"CROSS_RANK=3", "CROSS_RANK must be"}});
  ExpectFound(kHydra, {{"", "Hydra: head:9 with 2."},
                       {"PMI_RANK=0", "*head:9 "},
                       {"PMI_SIZE=2", "Hydra: *127.0.0.1:9 with 2."},
                       {"PMI_RANK=0 MPI_LOCALRANKID=1", "must be the first"},
                       {"MUSTER_RESOLVER=", "set MUSTER_RESOLVER"}});
  // srun's own variables for PMI.
  ExpectFound(kSlurm, {{"PMI_RANK=3 PMI_SIZE=5", "Slurm: "}});
  EXPECT_NE(Discover(EnvironmentOf(kHydra, "I_MPI_HYDRA_UUID=a"))->spec.name,
            Discover(EnvironmentOf(kHydra, "I_MPI_HYDRA_UUID=b"))->spec.name);
}

TEST(Discovery, FindsTheTrueLocalRankBehindAVirtualOne) {
  for (const auto& [changes, local_rank] :
       Rows{{"RANK=1 WORLD_SIZE=2", "1"},
            {"RANK=1 GROUP_RANK=0", "1"},
            {"RANK=6 WORLD_SIZE=7 GROUP_RANK=2", "1"},
            {"RANK=5 WORLD_SIZE=7 GROUP_RANK=2", "0"},
            {"RANK=2 TORCHELASTIC_ERROR_FILE=/t/attempt_0/1/error.json", "1"},
            {"RANK=3 CUDA_VISIBLE_DEVICES=5", "1"},
            // Nodes of 3, 2 and 1.
            {"RANK=3", "0"},
            {"RANK=3 CUDA_VISIBLE_DEVICES=5 "
             "TORCHELASTIC_ERROR_FILE=/t/attempt_0/0/error.json",
             "0"}}) {
    const Launch launch =
        FindLaunch(EnvironmentOf(kTorchrun, "LOCAL_RANK=0 ", changes)).value();
    EXPECT_EQ(absl::StrCat(launch.local_rank), local_rank) << changes;
  }
}

TEST(Discovery, OpenMpisLocalRanksNeedNotRiseWithItsRanks) {
  constexpr char kThree[] =
      "OMPI_COMM_WORLD_LOCAL_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=2 ";
  EXPECT_EQ(Discover(EnvironmentOf(kOpenMpi, kThree, "OMPI_COMM_WORLD_SIZE=3"))
                .value()
                .launch->local_rank,
            1);
  // Rank 0 may have a host to itself.
  EXPECT_FALSE(
      Discover(EnvironmentOf(kOpenMpi, kThree, "OMPI_COMM_WORLD_RANK=2"))
          .value()
          .launch->enrollment);
}

template <typename... Parts>
std::string UnknownJobIn(const Parts&... parts) {
  const Environment environment = EnvironmentOf(parts...);
  return std::string(
      CheckNoUnknownJob(environment, Discover(environment).value()).message());
}

TEST(JobSize, AJobThatCannotBeJoinedIsAnError) {
  for (const std::string variable :
       {"PMIX_RANK=1", "PMI_RANK=1", "PMI_ID=1", "PMI_SIZE=2",
        "FLUX_JOB_SIZE=2", "FLUX_TASK_RANK=1", "HOROVOD_SIZE=2",
        "PALS_RANKID=1", "WORLD_SIZE=2", "MV2_COMM_WORLD_SIZE=2",
        "MV2_COMM_WORLD_RANK=1", "LOCAL_WORLD_SIZE=2", "LOCAL_RANK=1",
        "MPI_LOCALNRANKS=2", "SLURM_PROCID=1"}) {
    EXPECT_THAT(UnknownJobIn(variable),
                testing::ContainsRegex(variable.substr(0, variable.find('=')) +
                                       " says .* one of (at least )?2, "));
  }
  EXPECT_THAT(UnknownJobIn(kSlurm, "HOROVOD_SIZE=6"), HasSubstr("one of 6"));
  EXPECT_THAT(UnknownJobIn(kHydra, "PMIX_RANK=4"), HasSubstr("at least 5"));
}

TEST(JobSize, AJobOfOneOrOfAKnownLauncherIsNot) {
  EXPECT_EQ(UnknownJobIn("PMIX_RANK=0 PMI_SIZE=1 WORLD_SIZE=x RANK=8"), "");
  // A batch script, outside any step.
  EXPECT_EQ(UnknownJobIn("SLURM_PROCID=0 SLURM_NTASKS=4"), "");
  EXPECT_EQ(UnknownJobIn(kSlurm, "PMIX_RANK=3 PMI_SIZE=5 LOCAL_WORLD_SIZE=8"),
            "");
  EXPECT_EQ(UnknownJobIn(kOpenMpi, "PMIX_RANK=1 HOROVOD_SIZE=4"), "");
  EXPECT_EQ(UnknownJobIn(kOpenMpi, kTorchrun, "RANK=1 WORLD_SIZE=2"), "");
}

// "a-0.s *a-1.s", where the star marks this pod.
std::string PodsOf(absl::string_view variables, absl::string_view hosts = "") {
  const absl::StatusOr<Discovery> found =
      ReadPod(EnvironmentOf(variables), hosts);
  if (!found.ok()) return std::string(found.status().message());
  std::vector<std::string> names;
  for (const WorkerSpec& worker : found->spec.workers) {
    names.push_back((worker.task == found->spec.task ? "*" : "") +
                    worker.address.host);
  }
  return absl::StrJoin(names, " ");
}

TEST(Discovery, ReadsAJobSet) {
  constexpr char kHosts[] =
      "127.0.0.1\tlocalhost\n"
      "10.1.2.3\tmy-set-w-1-0.my-set.ns.svc.cluster.local\tmy-set-w-1-0\n";
  const std::string pod =
      "HOSTNAME=my-set-w-1-0 JOB_COMPLETION_INDEX=0 MUSTER_WORKERS=2 ";
  EXPECT_EQ(PodsOf(pod, kHosts), "*my-set-w-1-0.my-set my-set-w-1-1.my-set");
  EXPECT_EQ(PodsOf(pod + "MUSTER_JOBS=2", kHosts),
            "my-set-w-0-0.my-set my-set-w-0-1.my-set *my-set-w-1-0.my-set "
            "my-set-w-1-1.my-set");
  EXPECT_THAT(PodsOf(pod + "MUSTER_JOBS=2"), HasSubstr("set MUSTER_SERVICE"));
  EXPECT_THAT(PodsOf(pod + "MUSTER_WORKERS=1", kHosts),
              HasSubstr("set MUSTER_JOBS"));
  EXPECT_THAT(PodsOf(pod + "HOSTNAME=my-set-w-2-0 MUSTER_JOBS=2", kHosts),
              HasSubstr("none of the 2 Jobs"));
}

TEST(Discovery, ReadsALeaderWorkerSet) {
  for (const auto& [variables, pods] :
       Rows{{"HOSTNAME=s-4", "*s-4.s s-4-1.s s-4-2.s"},
            {"HOSTNAME=s-4-2", "s-4.s s-4-1.s *s-4-2.s"},
            {"HOSTNAME=v-2-1 LWS_WORKER_INDEX=0",
             "*v-2-1.v-2 v-2-1-1.v-2 v-2-1-2.v-2"},
            {"HOSTNAME=node LWS_WORKER_INDEX=1 LWS_LEADER_ADDRESS=s-4.s-4.ns",
             "s-4.s-4.ns *s-4-1.s-4.ns s-4-2.s-4.ns"},
            {"HOSTNAME=s-4-3", "is not that of one of"},
            {"HOSTNAME=s-4 MUSTER_WORKERS=2", "differs from LWS_GROUP_SIZE"}}) {
    EXPECT_THAT(PodsOf("LWS_GROUP_SIZE=3 " + variables), HasSubstr(pods));
  }
  EXPECT_THAT(Found("LWS_GROUP_SIZE=2 HOSTNAME=s-0"),
              HasSubstr("Kubernetes: *s-0.s:7070 s-0-1.s:7070 "));
}

TEST(Discovery, ReadsKubernetes) {
  ExpectFound(
      kPod,
      {{"", "Kubernetes: my-job-0.my-job:7070 *my-job-1.my-job:7070 with 1."},
       {"MUSTER_SERVICE=s.ns.svc MUSTER_PORT=9 JOB_COMPLETION_INDEX=1",
        " *my-job-1.s.ns.svc:9 "},
       {"HOSTNAME=w-0.s.ns.svc.cluster.local", "*w-0.w:7070 w-1.w:7070 "},
       {"MUSTER_PORT=tcp://10.0.0.1:9", " *my-job-1.my-job:7070 "},
       // With hostNetwork, HOSTNAME is set to the pod's name.
       {"HOSTNAME=my-job-1-x7k2p JOB_COMPLETION_INDEX=1",
        " *my-job-1.my-job:7070 "},
       {"HOSTNAME=my-job-1-24567 JOB_COMPLETION_INDEX=1",
        " *my-job-1.my-job:7070 "},
       {"MUSTER_WORKERS=", "default:"},
       {"MUSTER_WORKERS= JOB_COMPLETION_INDEX=1", "set MUSTER_WORKERS"},
       {"MUSTER_WORKERS=1", "is no worker"},
       {"MUSTER_WORKERS=1025", "from 1 to 1024"},
       {"JOB_COMPLETION_INDEX=0", "is not the index"},
       {"HOSTNAME=web-5d8f7-x2k", "does not end in an index"},
       {"KUBERNETES_SERVICE_HOST=", "is for a Kubernetes pod"}});
}

TEST(Discovery, AFileMayGiveOnlySettings) {
  constexpr char kSettings[] = "heartbeat_timeout: 9s\nsecurity: {tls_dir: /t}";
  const Discovery found =
      Discover(EnvironmentOf(kSlurm, PipedFile(kSettings).variable())).value();
  EXPECT_EQ(found.source, "Slurm");
  EXPECT_EQ(found.spec.devices.size(), 2);
  EXPECT_EQ(found.spec.heartbeat_timeout, absl::Seconds(9));
  EXPECT_EQ(found.spec.security.tls_dir, "/t");
  EXPECT_THAT(
      Found(kSlurm,
            PipedFile("{cluster: {}, task: null, resolver: null, devices: 3}")
                .variable()),
      HasSubstr("Slurm: n1:9 *n2:9 n3:9 with 3."));
  EXPECT_THAT(Found(PipedFile(kSettings).variable()),
              HasSubstr("has no \"cluster\" key"));
  EXPECT_THAT(Found(kSlurm, PipedFile("clutser: {worker: a:1}").variable()),
              HasSubstr("did you mean \"cluster\""));
}

TEST(Discovery, NamesAFileThatCannotBeRead) {
  ExpectFound("MUSTER_CLUSTER=",
              {{"/", "/: is a directory"},
               {"/dev/zero", "larger than 1 MiB"},
               {"/no/such.yaml", "/no/such.yaml: cannot read"}});
}

Enrollment HostAt(const char* host, int first_rank, int local_size = 2) {
  return {"job", 6, first_rank, local_size, {host, 10 + first_rank}};
}

TEST(Registry, ListsWorkersByRankOnceAllHaveCome) {
  Registry registry(HostAt("head", 0), /*consecutive=*/true);
  ASSERT_TRUE(registry.Add(HostAt("10.0.0.3", 4)).ok());
  EXPECT_THAT(registry.DescribeMissing(), testing::EndsWith("ranks 0-3"));
  ASSERT_TRUE(registry.Add(HostAt("127.0.0.1", 0)).ok());
  registry.Remove(4);
  ASSERT_TRUE(registry.Add(HostAt("127.0.1.1", 2)).ok());
  EXPECT_THAT(registry.DescribeMissing(), testing::EndsWith("ranks 4-5"));
  EXPECT_FALSE(registry.complete());
  ASSERT_TRUE(registry.Add(HostAt("10.0.0.4", 4)).ok());

  registry.Remove(2);
  EXPECT_TRUE(registry.complete());
  EXPECT_TRUE(
      registry.addresses() ==
      (std::vector<Address>{{"head", 10}, {"head", 12}, {"10.0.0.4", 14}}));
  EXPECT_EQ(registry.IndexOf(4), 2);
  EXPECT_TRUE(registry.Add(HostAt("10.0.0.4", 4)).ok());
  EXPECT_THAT(registry.Add(HostAt("10.0.0.5", 4)).ToString(),
              HasSubstr("has all its workers"));
}

TEST(Registry, RefusesWhatDoesNotFit) {
  Registry registry(HostAt("head", 0), /*consecutive=*/false);
  ASSERT_TRUE(registry.Add(HostAt("b", 1)).ok());
  for (const auto& [enrollment, error] :
       std::initializer_list<std::pair<Enrollment, const char*>>{
           {{"other", 6, 2, 2, {"c", 1}}, "cannot join another job"},
           {{"job", 8, 2, 2, {"c", 1}}, "has 6 processes, not 8"},
           {{"job", 6, 2, 2, {"b", 11}}, "both appear to be at b:11"},
           {HostAt("c", 1), "b:11 has rank 1 already"},
           {HostAt("c", 2, 4), "more than the job's 6"},
           {HostAt("c", 0, 3), "No other host"},
           {HostAt("c", 5), "No other host"},
           {HostAt("c", -1), "No other host"},
           {HostAt("c", 2, 0), "No other host"}}) {
    EXPECT_THAT(registry.Add(enrollment).ToString(), HasSubstr(error));
  }
  EXPECT_THAT(registry.DescribeMissing(), HasSubstr("4 of the 6 processes"));
}

}  // namespace
}  // namespace muster::cluster
