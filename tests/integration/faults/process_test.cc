// Daemons and replicas among other processes: ports, sockets, names, proxies,
// signals and forks.

#include "tests/support/process.h"

#include <net/if.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "cluster/security/authority.h"
#include "muster/local_cluster.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

using client::ReservedPort;
using Words = std::vector<std::string>;

// Daemons that the test starts one by one, as an operator would.
class ByHand : public testing::Test {
 protected:
  static std::string MakeFolder() {
    std::string folder = testing::TempDir() + "muster-test-XXXXXX";
    Require(mkdtemp(folder.data()) != nullptr, "a folder");
    return folder;
  }

  ~ByHand() override { std::filesystem::remove_all(folder_); }

  std::string Path(absl::string_view name) const {
    return absl::StrCat(folder_, "/", name);
  }

  std::string Write(absl::string_view name, const std::string& text) const {
    std::ofstream(Path(name)) << text;
    return Path(name);
  }

  std::string AddressOf(int port) const {
    return ports_[port].address.ToString();
  }

  // A cluster file with workers at the first two ports.
  std::string Cluster(absl::string_view file,
                      absl::string_view settings) const {
    return Write(file, absl::StrCat("cluster: {worker: [", AddressOf(0), ", ",
                                    AddressOf(1), "]}\n", settings));
  }

  static Words Musterd(const std::string& file, int worker, Words flags = {}) {
    flags.insert(flags.begin(), {MUSTER_TEST_DAEMON, "--cluster", file,
                                 "--task", absl::StrCat("worker:", worker),
                                 "--parent", absl::StrCat(getpid())});
    return flags;
  }

  static void ExpectJobRuns(const std::string& first, const std::string& second,
                            const Words& environment = {}) {
    Replica replicas[] = {
        Replica({.address = first, .timeout = kPatience}, environment),
        Replica(
            {.address = second, .timeout = kPatience, .shared_memory = false},
            environment)};
    for (Replica& replica : replicas) replica.Tell("sum", kMedium);
    for (int rank = 0; rank < 2; ++rank) {
      EXPECT_EQ(replicas[rank].Answer().value(), rank);
      EXPECT_OK(replicas[rank].Answer().status());
    }
  }

  static void ExpectRefusal(const Words& command, absl::string_view text) {
    Process daemon(command);
    EXPECT_EQ(daemon.End(), "exit 1");
    EXPECT_TRUE(absl::StrContains(daemon.Log(), text)) << text;
    // A sanitizer would exit with the same status, after many more lines.
    const std::string log = daemon.Log();
    EXPECT_EQ(std::count(log.begin(), log.end(), '\n'), 1);
  }

  std::string folder_ = MakeFolder();
  ReservedPort ports_[3] = {ReservedPort::Create().value(),
                            ReservedPort::Create().value(),
                            ReservedPort::Create().value()};
  std::string file_ = Cluster("cluster.yaml", "name: vision");
};

// A daemon that must last until SIGTERM, and then exit cleanly.
class Daemon : public Process {
 public:
  explicit Daemon(const Words& command, const Words& environment = {})
      : Process(command, environment) {
    EXPECT_TRUE(AwaitLog("Listening on"));
  }
  ~Daemon() {
    if (!reaped()) {
      EXPECT_EQ(End(SIGTERM), "exit 0");
    }
  }
};

TEST_F(ByHand, ATakenPortOrSocketIsRefusedByName) {
  const std::string socket = Path("socket");
  const Daemon first(Musterd(file_, 0, {"--socket", socket}));
  ExpectRefusal(Musterd(file_, 0, {"--socket", Path("other")}), AddressOf(0));
  ExpectRefusal(Musterd(file_, 1, {"--socket", socket}), socket);
  const Daemon second(Musterd(file_, 1));
  ExpectJobRuns("unix:" + socket, AddressOf(1));
}

TEST_F(ByHand, SigtermRemovesTheSocketAndSigkillDoesNotBlockIt) {
  const Words command = Musterd(file_, 0, {"--socket", Path("socket")});
  EXPECT_EQ(Daemon(command).End(SIGKILL), "signal 9");
  EXPECT_TRUE(std::filesystem::is_socket(Path("socket")));
  EXPECT_EQ(Daemon(command).End(SIGTERM), "exit 0");
  EXPECT_FALSE(std::filesystem::exists(Path("socket")));
}

TEST_F(ByHand, ADaemonOfAnotherClusterIsRefusedWithTheReason) {
  const Daemon first(Musterd(file_, 0));
  for (const auto& [settings, reason] :
       {std::pair("name: speech",
                  R"("speech" cannot join another cluster, "vision")"),
        std::pair("name: vision\nheartbeat_timeout: 9s",
                  "different cluster files")}) {
    const Daemon stranger(Musterd(Cluster("other.yaml", settings), 1));
    EXPECT_TRUE(first.AwaitLog(reason));
    EXPECT_TRUE(stranger.AwaitLog(reason));
    EXPECT_TRUE(
        Failed(Group::Connect({.address = AddressOf(1), .timeout = kNotice / 4})
                   .status(),
               Code::kDeadlineExceeded, {}, {reason}));
  }
  const Daemon second(Musterd(file_, 1));
  ExpectJobRuns(AddressOf(0), AddressOf(1));
}

TEST_F(ByHand, AnOldIncarnationIsRefusedWithTheReason) {
  const Daemon first(Musterd(file_, 0));
  const Daemon old(
      Musterd(file_, 1, {"--listen", AddressOf(2), "--socket", Path("old")}));
  const Daemon second(Musterd(file_, 1));
  EXPECT_TRUE(old.AwaitLog("old incarnation of worker:1"));
  ExpectJobRuns(AddressOf(0), AddressOf(1));
}

TEST_F(ByHand, TheFirstWorkerMayStartLast) {
  // The replica is earlier still.
  Replica early({.address = AddressOf(1), .timeout = kPatience});
  const Daemon second(Musterd(file_, 1));
  EXPECT_TRUE(second.AwaitLog("Waiting for worker:0 at " + AddressOf(0)));
  const Daemon first(Musterd(file_, 0));
  Group group =
      Group::Connect({.address = AddressOf(0), .timeout = kPatience}).value();
  EXPECT_EQ(early.Answer().value(), 1);
  early.Tell("sum", kMedium);
  EXPECT_OK(Sum(group, kMedium).Wait());
  EXPECT_OK(early.Answer().status());
}

TEST_F(ByHand, AProxyInTheEnvironmentSeesNoConnection) {
  pollfd proxy = {.fd = ports_[2].socket.get(), .events = POLLIN};
  ASSERT_EQ(listen(proxy.fd, SOMAXCONN), 0);
  Words environment;
  for (const char* name : {"http_proxy", "https_proxy", "grpc_proxy"}) {
    environment.push_back(absl::StrCat(name, "=http://", AddressOf(2)));
  }
  const Daemon first(Musterd(file_, 0), environment);
  const Daemon second(Musterd(file_, 1), environment);
  ExpectJobRuns(AddressOf(0), AddressOf(1), environment);
  EXPECT_EQ(poll(&proxy, 1, 0), 0);
}

// The test runs itself again in a network that has only loopback, where it can
// have its own /etc/hosts and nothing can reach a daemon that listens widely.
TEST_F(ByHand, HostNamesMayResolveLateOrToLoopback) {
  if (std::getenv("IN_PRIVATE_NETWORK") == nullptr) {
    if (Process({"/bin/sh", "-c",
                 "unshare -rmn mount --bind /etc/hosts /etc/hosts"})
            .End() != "exit 0") {
      GTEST_SKIP() << "This machine does not allow user namespaces.";
    }
    Process inner({"/bin/sh", "-c", R"(exec unshare -rmn "$0" "$1" >&2)",
                   std::filesystem::read_symlink("/proc/self/exe"),
                   "--gtest_filter=ByHand.HostNames*"},
                  {"IN_PRIVATE_NETWORK=1"});
    EXPECT_EQ(inner.End(), "exit 0");
    return;
  }
  ifreq loopback = {};
  std::copy_n("lo", 3, loopback.ifr_name);
  loopback.ifr_flags = IFF_UP;
  ASSERT_EQ(ioctl(ports_[0].socket.get(), SIOCSIFFLAGS, &loopback), 0);
  const std::string hosts = Write("hosts", "127.0.1.1 node-b\n");
  ASSERT_EQ(mount(hosts.c_str(), "/etc/hosts", nullptr, MS_BIND, nullptr), 0);

  const std::string file =
      Write("hosts.yaml", "cluster: {worker: [node-a:7070, node-b:7071]}");
  ExpectRefusal(Musterd(file, 1), "--insecure");
  const Daemon second(Musterd(file, 1, {"--insecure"}));
  EXPECT_TRUE(second.AwaitLog("Waiting for worker:0 at node-a:7070"));

  // Each host sees itself at 127.0.1.1, and is reached at another address.
  Freeze(second.pid());
  Write("hosts", "127.0.1.1 node-a\n");
  const Daemon first(Musterd(file, 0, {"--insecure"}));
  Write("hosts", "127.0.0.2 node-a\n127.0.0.3 node-b\n");
  Thaw(second.pid());
  ExpectJobRuns("node-a:7070", "node-b:7071");
}

// With TLS, the socket is gRPC's own.
TEST_F(ByHand, AForkedChildDoesNotProlongASessionOverTls) {
  AdoptOrphans();
  const absl::Time expiry = absl::Now() + absl::Hours(1);
  const cluster::KeyPair authority = cluster::CreateAuthority(expiry).value();
  const cluster::KeyPair own =
      cluster::IssueCertificate(authority, "test", expiry).value();
  Write("ca.crt", authority.certificate);
  Write("tls.crt", own.certificate);
  Write("tls.key", own.key);
  const Daemon first(Musterd(file_, 0, {"--tls-dir", folder_}));
  const Daemon second(Musterd(file_, 1, {"--tls-dir", folder_}));

  Replica replica({.address = AddressOf(1), .shared_memory = false},
                  {"MUSTER_TLS_DIR=" + folder_});
  Group group = Group::Connect({.address = AddressOf(0),
                                .timeout = kPatience,
                                .shared_memory = false,
                                .tls_dir = folder_})
                    .value();
  EXPECT_EQ(replica.Answer().value(), 1);
  replica.Tell("linger");
  const auto child = static_cast<pid_t>(replica.Answer().value());
  const Stopwatch stopwatch;
  replica.Kill();
  EXPECT_TRUE(Failed(group.Barrier(), Code::kUnavailable, {1}));
  EXPECT_LT(stopwatch.elapsed(), kNotice);
  replica.CloseInput();
  EXPECT_EQ(AwaitEnding(child), "exit 0");
}

TEST_F(ByHand, AForkedChildNeitherEndsNorProlongsTheHostsDaemon) {
  AdoptOrphans();
  Replica replica({},
                  {"MUSTER_CLUSTER=" +
                   Write("one.yaml", "cluster:\n  worker: " + AddressOf(0))});
  EXPECT_EQ(replica.Answer().value(), 0);
  const std::vector<pid_t> daemons = ChildrenOf(replica.pid());
  ASSERT_EQ(daemons.size(), 1U);
  replica.Tell("fork");
  replica.Tell("reap", replica.Answer().value());
  EXPECT_EQ(DescribeEnding(replica.Answer().value()), "exit 0");
  replica.Tell("sum", kMedium);
  EXPECT_OK(replica.Answer().status());

  replica.Tell("linger");
  const auto child = static_cast<pid_t>(replica.Answer().value());
  replica.Kill();
  EXPECT_EQ(AwaitEnding(daemons[0]), "exit 0");
  replica.CloseInput();
  EXPECT_EQ(AwaitEnding(child), "exit 0");
}

TEST(Processes, ALocalClusterAsksForItsTokenOverTcp) {
  const LocalCluster cluster = LocalCluster::Start().value();
  ConnectOptions options = cluster.OptionsFor(0);
  options.shared_memory = false;
  EXPECT_OK(Group::Connect(options).status());
  options.token = "not-its-token";
  EXPECT_TRUE(Failed(Group::Connect(options).status(), Code::kUnauthenticated,
                     {}, {"token is wrong"}));
}

TEST(Processes, SigtermEndsWaitingCallsAndThenTheDaemon) {
  Testbed testbed({.devices = {1, 2, 1}});
  Groups groups = testbed.Connect();
  std::deque<Sum> sums;
  for (int rank = 0; rank < 3; ++rank) {
    sums.emplace_back(groups[rank], kMedium);
    testbed.AwaitCall(rank);
  }
  const Stopwatch stopwatch;
  testbed.Terminate(1);
  for (const Sum& sum : sums) EXPECT_EQ(sum.Wait().code(), Code::kUnavailable);
  EXPECT_LT(stopwatch.elapsed(), kNotice);
  const std::vector<int> ranks = RanksAtFault(sums[0].Wait());
  EXPECT_TRUE(!ranks.empty() && ranks.front() >= 1 && ranks.back() <= 2);
}

TEST(Processes, AnIdleSessionStaysConnected) {
  const Testbed testbed(
      {.devices = {2, 2}, .heartbeat_timeout = kHeartbeat / 2});
  Groups groups = testbed.Connect();
  absl::SleepFor(2 * kHeartbeat);
  ExpectWorking(groups);
}

TEST(Processes, AForkedChildNeitherUsesNorEndsNorProlongsTheSession) {
  AdoptOrphans();
  for (const Transport transport :
       {Transport::kSharedMemory, Transport::kGrpc}) {
    Job job({.devices = {1, 1}, .transport = transport}, 1);
    job.ExpectWorking();
    job.replica->Tell("fork");
    job.replica->Tell("reap", job.replica->Answer().value());
    EXPECT_EQ(DescribeEnding(job.replica->Answer().value()), "exit 0");
    job.ExpectWorking();

    job.replica->Tell("linger");
    const auto child = static_cast<pid_t>(job.replica->Answer().value());
    const Stopwatch stopwatch;
    job.replica->Kill();
    EXPECT_TRUE(Failed(job.groups[0].Barrier(), Code::kUnavailable, {1}));
    EXPECT_LT(stopwatch.elapsed(), kNotice);
    job.replica->CloseInput();
    EXPECT_EQ(AwaitEnding(child), "exit 0");
  }
}

TEST(Processes, CtrlCOrSigkillWhileWaitingLeavesNoDaemon) {
  AdoptOrphans();
  for (const int signal : {SIGINT, SIGKILL}) {
    Replica replica({});
    replica.Tell("host", 2);
    EXPECT_EQ(replica.Answer().value(), 0);
    EXPECT_EQ(replica.Answer().value(), 2);
    // Those two, and the one of its own group of one.
    const std::vector<pid_t> daemons = ChildrenOf(replica.pid());
    EXPECT_EQ(daemons.size(), 3U);
    const Stopwatch stopwatch;
    EXPECT_EQ(replica.End(signal), absl::StrCat("signal ", signal));
    for (const pid_t daemon : daemons) EXPECT_EQ(AwaitEnding(daemon), "exit 0");
    EXPECT_LT(stopwatch.elapsed(), kNotice);
  }
}

TEST(Processes, WithNothingConfiguredAReplicaIsAGroupOfOne) {
  unsetenv("MUSTER_ADDRESS");
  Group group = Group::Connect().value();
  EXPECT_EQ(group.size(), 1);
  EXPECT_EQ(ChildrenOf(getpid()).size(), 1U);
  const Sum sum(group, kMedium, {}, Memory::kShared);
  EXPECT_OK(sum.Wait());
  group.Close();
  EXPECT_EQ(ChildrenOf(getpid()).size(), 0U);
  // Shared memory outlives the group.
  EXPECT_OK(sum.Wait());
}

TEST(Processes, AReplicaFindsItsDeviceInTheEnvironment) {
  const Testbed testbed({.devices = {1, 2}});
  const ConnectOptions options = testbed.OptionsFor(2);
  Replica replica({},
                  {"MUSTER_ADDRESS=" + options.address,
                   "MUSTER_DEVICE=" + options.device, "MUSTER_TIMEOUT=300ms"});
  EXPECT_TRUE(
      Failed(replica.Answer().status(), Code::kDeadlineExceeded, {0, 1}));
}

TEST(Processes, ALocalClusterReturnsTheFirstError) {
  const LocalCluster cluster = LocalCluster::Start({.devices = {2, 1}}).value();
  EXPECT_OK(
      cluster.Run([](Group& group) { return Sum(group, kMedium).Wait(); }));
  EXPECT_EQ(cluster.Run([](Group& group) {
    return group.rank() == 1 ? absl::NotFoundError("no shard")
                             : group.Barrier();
  }),
            absl::NotFoundError("no shard"));
}

}  // namespace
}  // namespace muster::test
