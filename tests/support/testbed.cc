#include "tests/support/testbed.h"

#include <algorithm>
#include <csignal>
#include <future>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/channel/worker_status.h"
#include "tests/support/process.h"

namespace muster::test {
Testbed::Testbed(const TestbedOptions& options)
    : transport_(options.transport) {
  client::DaemonOptions daemons = {
      .devices = options.named_devices,
      .daemon = MUSTER_TEST_DAEMON,
      .separate_resolver = options.separate_resolver};
  daemons.devices.insert(daemons.devices.end(), options.devices.begin(),
                         options.devices.end());
  for (int i = 0; i < std::ssize(daemons.devices); ++i) running_.insert(i);
  daemons.spec.tuning = options.tuning;
  if (options.heartbeat_timeout) {
    daemons.spec.heartbeat_timeout = *options.heartbeat_timeout;
  }
  daemons_ = client::Daemons::Start(std::move(daemons)).value();

  if (options.separate_resolver) running_.insert(kResolver);
}

ConnectOptions Testbed::OptionsFor(int rank) const {
  ConnectOptions options = daemons_->OptionsFor(rank);
  options.timeout = kPatience;
  options.shared_memory = transport_ == Transport::kMixed
                              ? rank % 2 == 0
                              : transport_ == Transport::kSharedMemory;
  return options;
}

ConnectOptions Testbed::At(int worker, ConnectOptions options) const {
  options.address = daemons_->spec().workers[worker].address.ToString();
  options.token = daemons_->credentials().token;
  options.timeout = kPatience;
  return options;
}

Groups Testbed::Connect(const std::set<int>& elsewhere) const {
  std::vector<std::future<absl::StatusOr<Group>>> connecting;
  for (int rank = 0; rank < size(); ++rank) {
    if (elsewhere.contains(rank)) continue;
    connecting.push_back(
        std::async(std::launch::async, &Group::Connect, OptionsFor(rank)));
  }
  Groups groups;
  groups.reserve(connecting.size());
  for (auto& group : connecting) groups.push_back(group.get().value());
  return groups;
}

void Testbed::Kill(int worker) {
  kill(pid(worker), SIGKILL);
  ExpectEnding(worker, "signal 9");
}

void Testbed::Terminate(int worker) {
  kill(pid(worker), SIGTERM);
  ExpectEnding(worker, "exit 0");
}

void Testbed::Restart(int worker) {
  if (running_.contains(worker)) Kill(worker);
  const absl::Status status = daemons_->Restart(worker);
  Require(status.ok(), absl::StrCat("a new daemon: ", status.message()));
  running_.insert(worker);
}

void Testbed::Stop() {
  for (const int worker : running_) {
    Thaw(pid(worker));
    kill(pid(worker), SIGTERM);
  }
  while (!running_.empty()) ExpectEnding(*running_.begin(), "exit 0");
}

void Testbed::ExpectEnding(int worker, const std::string& ending) {
  std::optional<int> status;
  Eventually([&] { return (status = daemons_->Poll(worker)).has_value(); });
  EXPECT_EQ(status ? DescribeEnding(*status) : "stuck", ending)
      << "for the daemon of worker " << worker;
  running_.erase(worker);
}

v1::WorkerStatus Testbed::StatusOf(int worker) const {
  const cluster::Address& address = daemons_->spec().workers[worker].address;
  return client::GetWorkerStatus({address.ToString()}, kPatience)[0].value();
}

void Testbed::AwaitCall(int rank, int worker) const {
  const auto waits = [&] {
    const v1::WorkerStatus status = StatusOf(worker);
    for (const v1::GroupStatus& group : status.groups()) {
      for (const v1::PendingCall& call : group.pending()) {
        const auto& arrived = call.arrived();
        if (std::count(arrived.begin(), arrived.end(), rank) > 0) return true;
      }
    }
    return false;
  };
  Require(Eventually(waits), absl::StrCat("a call from rank ", rank));
}

void Testbed::OnEachWorker(absl::FunctionRef<void(Strategy&)> each,
                           std::optional<absl::Duration> timeout) const {
  std::vector<std::future<void>> threads;
  for (const cluster::WorkerSpec& worker : daemons_->spec().workers) {
    threads.push_back(std::async(std::launch::async, [&] {
      SCOPED_TRACE("on " + worker.task.ToString());
      Strategy strategy =
          Strategy::Create({.arrangement = Arrangement::kMultiWorkerMirrored,
                            .address = worker.address.ToString(),
                            .timeout = timeout})
              .value();
      each(strategy);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

void Testbed::AwaitJoining(int worker, int count) const {
  const auto waiting = [&] {
    const v1::WorkerStatus status = StatusOf(worker);
    return count == std::count_if(status.devices().begin(),
                                  status.devices().end(),
                                  [](const v1::DeviceStatus& device) {
                                    return device.state() == device.WAITING;
                                  });
  };
  Require(Eventually(waiting), absl::StrCat("joiners on worker ", worker));
}

void Testbed::AwaitUnlinked(int worker, int peer) const {
  Require(
      Eventually([&] { return !StatusOf(worker).workers(peer).connected(); }),
      absl::StrCat("worker ", worker, " to lose its links"));
}

void Testbed::AwaitBreak(int worker) const {
  const auto knows = [&] {
    const v1::WorkerStatus status = StatusOf(worker);
    return status.groups().empty() || status.groups(0).has_error();
  };
  Require(Eventually(knows), absl::StrCat("a break on worker ", worker));
}

std::vector<int64_t> Testbed::TensorBytesSentBy(
    absl::FunctionRef<void()> work) const {
  const std::vector<cluster::WorkerSpec>& workers = daemons_->spec().workers;
  std::vector<int64_t> bytes(workers.size());
  for (size_t i = 0; i < workers.size(); ++i) {
    bytes[i] -= StatusOf(i).tensor_bytes_sent();
  }
  work();
  for (size_t i = 0; i < workers.size(); ++i) {
    bytes[i] += StatusOf(i).tensor_bytes_sent();
  }
  return bytes;
}

Job::Job(const TestbedOptions& options, int rank)
    : testbed(options),
      replica(testbed.OptionsFor(rank)),
      groups(testbed.Connect({rank})) {
  EXPECT_EQ(replica->Answer().value(), rank);
}

void Job::ExpectWorking() {
  replica->Tell("sum", kSmall);
  replica->Tell("sum", kMedium);
  test::ExpectWorking(groups);
  EXPECT_OK(replica->Answer().status());
  EXPECT_OK(replica->Answer().status());
}

Joining Join(const ConnectOptions& options) {
  return std::async(std::launch::async,
                    [options] { return Group::Connect(options); });
}

Groups JoinAll(const std::vector<ConnectOptions>& replicas) {
  std::vector<Joining> joining;
  joining.reserve(replicas.size());
  for (const ConnectOptions& options : replicas)
    joining.push_back(Join(options));
  Groups groups;
  for (Joining& each : joining) groups.push_back(each.get().value());
  return groups;
}

void OnEach(Groups& groups, absl::FunctionRef<void(Group&)> each) {
  std::vector<std::future<void>> threads;
  threads.reserve(groups.size());
  for (Group& group : groups) {
    threads.push_back(std::async(std::launch::async, [&] {
      SCOPED_TRACE(absl::StrCat("on rank ", group.rank()));
      each(group);
    }));
  }
  for (std::future<void>& thread : threads) thread.get();
}

std::deque<Sum> StartSums(Groups& groups, int64_t count,
                          const CallOptions& options, Memory memory) {
  std::deque<Sum> sums;
  for (Group& group : groups) sums.emplace_back(group, count, options, memory);
  return sums;
}

void ExpectWorking(Groups& groups) {
  OnEach(groups, [](Group& group) {
    EXPECT_OK(Sum(group, kSmall).Wait());
    EXPECT_OK(Sum(group, kMedium).Wait());
  });
}

testing::AssertionResult Failed(const absl::Status& status, Code code,
                                const std::vector<int>& ranks,
                                const std::vector<std::string>& texts) {
  const auto said = [&](const std::string& text) {
    return absl::StrContains(status.message(), text);
  };
  if (status.code() == code && RanksAtFault(status) == ranks &&
      std::all_of(texts.begin(), texts.end(), said)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << "\nExpected " << code << " with ranks {"
         << absl::StrJoin(ranks, ",") << "}, saying {"
         << absl::StrJoin(texts, " | ") << "}\nbut got " << status;
}

}  // namespace muster::test
