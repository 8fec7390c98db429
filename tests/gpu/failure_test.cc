// Failures of groups on GPUs. The doubles' switches stop a call at the worst
// moment.

#include <deque>
#include <optional>
#include <vector>

#include "tests/gpu/hardware.h"
#include "tests/support/canvas.h"

namespace muster::test {
namespace {

void ExpectAllFail(const std::deque<Sum>& sums, Code code,
                   const std::vector<int>& ranks,
                   const std::vector<std::string>& texts = {}) {
  for (const Sum& sum : sums)
    EXPECT_TRUE(Failed(sum.Wait(), code, ranks, texts));
}

void ExpectReformed(const Testbed& testbed, Groups& groups) {
  OnEach(groups, [&](Group& group) {
    EXPECT_OK(group.Reform({.min_size = groups.size()}).status());
  });
  ExpectWorking(groups);
  EXPECT_TRUE(UsedNccl(testbed, 2));
}

// On real GPUs, nothing holds the kernels, and the kill may come before them.
class MidCall {
 public:
  MidCall(Job& job, int worker) {
    if (OnDoubles()) hold_.emplace("hold");
    job.replica->Tell("sum", OnDoubles() ? kMedium : kLarge);
    if (!OnDoubles()) {
      job.testbed.AwaitCall(job.testbed.size() - 1);
      Freeze(job.replica->pid());
    }
    sums = StartSums(job.groups, OnDoubles() ? kMedium : kLarge);
    if (OnDoubles()) AwaitSwitch("holding", job.testbed.pid(worker));
  }

  // A call that has ended on the real thing is whole, and the next one fails.
  void ExpectLost(Groups& groups, const std::vector<int>& ranks) {
    const Stopwatch stopwatch;
    for (size_t i = 0; i < groups.size(); ++i) {
      absl::Status status = sums[i].Wait();
      if (status.ok() && !OnDoubles()) status = Sum(groups[i], kSmall).Wait();
      EXPECT_TRUE(Failed(status, Code::kUnavailable, ranks));
    }
    EXPECT_LT(stopwatch.elapsed(), kNotice);
    hold_.reset();
  }

  std::deque<Sum> sums;

 private:
  std::optional<Switch> hold_;
};

TEST(GpuFailures, AReplicaIsKilledInMidCallAndComesBack) {
  Job job(WithGpus({2, 2}), 3);
  job.ExpectWorking();
  MidCall call(job, 1);
  job.replica->Kill();
  call.ExpectLost(job.groups, {3});
  ExpectReformed(job.testbed, job.groups);

  job.replica.emplace(job.testbed.OptionsFor(3));
  OnEach(job.groups, [](Group& group) { EXPECT_OK(group.Reform().status()); });
  EXPECT_EQ(job.replica->Answer().value(), 3);
  job.ExpectWorking();
  EXPECT_TRUE(UsedNccl(job.testbed, 2));
}

TEST(GpuFailures, ADaemonIsKilledInMidCall) {
  Job job(WithGpus({1, 1, 1}), 2);
  job.ExpectWorking();
  MidCall call(job, 2);
  job.testbed.Kill(2);
  call.ExpectLost(job.groups, {2});
  job.replica->Kill();
  ExpectReformed(job.testbed, job.groups);
}

TEST(GpuFailures, AFastReplicasExitSparesTheLastCall) {
  for (int i = 0; i < 3; ++i) {
    Job job(WithGpus({1, 1}), 1);
    job.replica->Tell("last", kMedium);
    const Sum sum(job.groups[0], kMedium);
    EXPECT_EQ(job.replica->End(), "exit 0");
    job.testbed.Terminate(1);
    EXPECT_OK(sum.Wait());
  }
}

TEST(GpuFailures, AMismatchLeavesTheOutputAndTheGroupAsTheyWere) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    const Array ones = MakeArray(DType::kFloat32, {40'000 + group.rank()},
                                 std::vector(40'000 + group.rank(), 1.0));
    const Tensor x = Tensor::CopyOf(ViewOf(ones), group.gpu()).value();
    EXPECT_TRUE(Failed(group.AllReduce(x, {.out = x}).status(),
                       Code::kInvalidArgument, {1}, {"Shape mismatch"}));
    EXPECT_TRUE(Equals(x, ones));
  });
  ExpectWorking(groups);
}

// The worker that has gone will never join a communicator.
TEST(GpuFailures, SendsGoOnAfterAThirdReplicaHasLeft) {
  Testbed testbed(WithGpus({1, 1, 1}));
  Groups groups = testbed.Connect();
  groups.erase(groups.begin());
  testbed.Terminate(0);
  const Array message = MakeArray(DType::kFloat32, {2}, {4, 2});
  const Tensor sent = Tensor::CopyOf(ViewOf(message), groups[0].gpu()).value();
  const AnyFuture send = groups[0].SendAsync(sent, 2);
  EXPECT_TRUE(
      Equals(groups[1].RecvLike(TensorView().On(groups[1].gpu()), 1).value(),
             message));
  EXPECT_OK(send.Wait());
}

TEST(DoublesFailures, AKernelThatNeverEndsIsATimeout) {
  const Testbed testbed(WithGpus({2, 2}));
  Groups groups = testbed.Connect();
  {
    const Switch hold("hold");
    ExpectAllFail(
        StartSums(groups, kSmall, {.timeout = absl::Milliseconds(300)}),
        Code::kDeadlineExceeded, {}, {"NCCL has not finished"});
  }
  for (int worker = 0; worker < 2; ++worker)
    AwaitSwitch("aborted", testbed.pid(worker));
  ExpectReformed(testbed, groups);
}

// The other worker's kernel then ends without an error, and without the sum.
TEST(DoublesFailures, AnErrorOnOneWorkerGivesNoResultOnAnother) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  {
    const Switch hold("hold");
    const std::deque<Sum> sums = StartSums(groups, kMedium);
    for (int worker = 0; worker < 2; ++worker)
      AwaitSwitch("holding", testbed.pid(worker));
    const Switch error("nccl-error", testbed.pid(1));
    const Stopwatch stopwatch;
    ExpectAllFail(sums, Code::kUnavailable, {1},
                  {"NCCL has stopped on worker:1", "unhandled system error"});
    EXPECT_LT(stopwatch.elapsed(), kNotice);
  }
  ExpectReformed(testbed, groups);
}

TEST(DoublesFailures, ACommunicatorThatCannotBeMadeBreaksTheGroup) {
  const Testbed testbed(WithGpus({1, 2}));
  Groups groups = testbed.Connect();
  {
    const Switch error("init-error", testbed.pid(1));
    ExpectAllFail(StartSums(groups, kSmall), Code::kUnavailable, {1, 2},
                  {"NCCL has stopped on worker:1"});
  }
  ExpectReformed(testbed, groups);
}

TEST(DoublesFailures, ADaemonDiesWhileTheCommunicatorIsMade) {
  Job job(WithGpus({1, 1}), 1);
  std::optional<Switch> hold(std::in_place, "hold-init", job.testbed.pid(1));
  job.replica->Tell("sum", kSmall);
  const std::deque<Sum> sums = StartSums(job.groups, kSmall);
  AwaitSwitch("holding", job.testbed.pid(1));
  job.testbed.Kill(1);
  ExpectAllFail(sums, Code::kUnavailable, {1});
  job.replica->Kill();
  ExpectReformed(job.testbed, job.groups);
}

TEST(DoublesFailures, AFrozenDaemonIsGivenUpAndKeepsOffTheTensors) {
  TestbedOptions options = WithGpus({1, 1});
  options.heartbeat_timeout = kHeartbeat;
  const Testbed testbed(options);
  Groups groups = testbed.Connect();
  const Array ones =
      MakeArray(DType::kFloat32, {40'000}, std::vector(40'000, 1.0));
  const Tensor x = Tensor::CopyOf(ViewOf(ones), groups[0].gpu()).value();
  const Tensor y = Tensor::CopyOf(ViewOf(ones), groups[1].gpu()).value();
  std::optional<Gate> gate(std::in_place, groups[1].gpu()->index);
  const Future<Tensor> root =
      groups[0].AllReduceAsync(x, {.hint = Hint::kRing});
  const Future<Tensor> other = groups[1].AllReduceAsync(
      y.On(gate->gpu()), {.out = y, .hint = Hint::kRing});
  testbed.AwaitCall(1, 0);
  testbed.AwaitCall(0, 1);
  Freeze(testbed.pid(1));
  gate.reset();
  EXPECT_TRUE(Failed(root.Wait(), Code::kUnavailable, {1}));
  EXPECT_TRUE(Failed(other.Wait(), Code::kUnavailable, {1}, {"frozen"}));
  Thaw(testbed.pid(1));
  OnEach(groups, [](Group& group) { group.Close(); });
  groups = testbed.Connect();
  EXPECT_TRUE(Equals(y, ones));
}

// Were the call over, the program could free what the kernels still use.
TEST(DoublesFailures, ACallEndsOnlyOnceItsKernelsHaveStopped) {
  const Testbed testbed(WithGpus({1}));
  Groups groups = testbed.Connect();
  {
    const Switch hold("hold");
    std::optional<Switch> slow(std::in_place, "slow-abort");
    const std::deque<Sum> sums = StartSums(groups, kMedium);
    AwaitSwitch("holding", testbed.pid(0));
    sums[0].future().Cancel();
    AwaitSwitch("aborted", testbed.pid(0));
    EXPECT_EQ(CountEngines(testbed).nccl, 0);  // The daemon still answers.
    EXPECT_FALSE(sums[0].future().WaitFor(absl::Milliseconds(100)));
    slow.reset();
    ExpectAllFail(sums, Code::kCancelled, {0});
  }
  ExpectReformed(testbed, groups);
}

TEST(DoublesFailures, AnErrorSaysWhichOutputsAKernelMayStillWrite) {
  const Testbed testbed(WithGpus({2}));
  Groups groups = testbed.Connect();
  const Switch hold("hold");
  const Switch slow("slow-abort");
  const Sum plain(groups[0], kMedium);
  const Sum shared(groups[1], kMedium, {}, Memory::kShared);
  AwaitSwitch("holding", testbed.pid(0));
  plain.future().Cancel();
  EXPECT_TRUE(
      Failed(shared.Wait(), Code::kCancelled, {0}, {"may still write"}));
  EXPECT_TRUE(Failed(plain.Wait(), Code::kCancelled, {0}));
  EXPECT_THAT(plain.Wait().message(),
              testing::Not(testing::HasSubstr("still write")));
}

TEST(DoublesFailures, AFrozenDaemonsKernelMayStillWriteToo) {
  TestbedOptions options = WithGpus({1});
  options.heartbeat_timeout = kHeartbeat;
  const Testbed testbed(options);
  Groups groups = testbed.Connect();
  const Switch hold("hold");
  const Sum sum(groups[0], kMedium, {}, Memory::kShared);
  AwaitSwitch("holding", testbed.pid(0));
  Freeze(testbed.pid(0));
  EXPECT_TRUE(Failed(sum.Wait(), Code::kUnavailable, {0},
                     {"frozen", "may still write"}));
  Thaw(testbed.pid(0));
}

TEST(DoublesFailures, AnAbortBreaksOnlyItsOwnGroup) {
  const Testbed testbed(WithGpus({1, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    Group subgroup = group.Subgroup({0, 1}).value();
    EXPECT_OK(Sum(subgroup, kSmall).Wait());
    EXPECT_OK(group.Barrier());
    const Sum doomed(subgroup, kMedium);
    const Sum spared(group, kMedium);
    subgroup.Abort("enough");
    EXPECT_OK(spared.Wait());
    EXPECT_EQ(Sum(subgroup, kSmall).Wait().code(), Code::kCancelled);
  });
}

TEST(DoublesFailures, ACopyThatFailsBreaksTheGroup) {
  TestbedOptions options = WithGpus({1});
  options.devices = {1};
  const Testbed testbed(options);
  Groups groups = testbed.Connect();
  const Switch error("copy-error", testbed.pid(0));
  ExpectAllFail(StartSums(groups, kMedium), Code::kCancelled, {0},
                {"cudaMemcpyAsync failed"});
}

}  // namespace
}  // namespace muster::test
