// Deaths, freezes, absences and aborts: the code, the ranks at fault and the
// time limit that docs/failures.md promises for each.

#include <algorithm>
#include <csignal>
#include <cstring>
#include <deque>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "tests/support/process.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

// Of calls that are meant to run out of time.
constexpr absl::Duration kTimeout = absl::Seconds(kSanitized ? 6 : 1);

void Mark(const Tensor& tensor) {
  std::memset(tensor.mutable_data(), 0x5a, tensor.num_bytes());
}

bool IsMarked(const Tensor& tensor) {
  const std::byte* data = tensor.data();
  return data[0] == std::byte{0x5a} &&
         std::memcmp(data, data + 1, tensor.num_bytes() - 1) == 0;
}

enum class Victim : uint8_t { kReplica, kDaemon, kResolverAlone };
enum class Blow : uint8_t { kKill, kFreeze };
// Of a large transfer. Before it, the others already wait in the call.
enum class Moment : uint8_t { kBefore, kDuring, kAfter };

struct Fault {
  Victim victim;
  Blow blow;
  Moment moment;
  Transport transport = Transport::kMixed;
  Memory memory = Memory::kPlain;
};

std::vector<Fault> AllFaults() {
  std::vector<Fault> faults;
  for (const Victim victim :
       {Victim::kReplica, Victim::kDaemon, Victim::kResolverAlone}) {
    for (const Blow blow : {Blow::kKill, Blow::kFreeze}) {
      for (const Moment moment :
           {Moment::kBefore, Moment::kDuring, Moment::kAfter}) {
        faults.push_back({victim, blow, moment});
      }
      if (victim == Victim::kResolverAlone) continue;
      faults.push_back({victim, blow, Moment::kDuring, Transport::kGrpc});
      faults.push_back({victim, blow, Moment::kDuring, Transport::kSharedMemory,
                        Memory::kShared});
    }
  }
  return faults;
}

std::string NameFault(const testing::TestParamInfo<Fault>& info) {
  const auto word = [](auto value, const std::vector<std::string>& words) {
    return words[static_cast<size_t>(value)];
  };
  return absl::StrCat(
      word(info.param.blow, {"Kill", "Freeze"}),
      word(info.param.victim, {"Replica", "Daemon", "Resolver"}),
      word(info.param.moment, {"Before", "During", "After"}),
      word(info.param.transport, {"", "InSharedMemory", "OverGrpc"}));
}

// Worker 1 holds ranks 1 and 2. The victim is its daemon, rank 2 or the
// resolver.
class Faults : public testing::TestWithParam<Fault> {
 protected:
  // Brings the job to the moment of the blow. Returns with `sums_` running.
  void Approach(const CallOptions& options) {
    const Fault& fault = GetParam();
    if (fault.moment == Moment::kBefore) {
      sums_ = StartSums(job_.groups, kLarge, options);
      for (const Group& group : job_.groups)
        job_.testbed.AwaitCall(group.rank());
    } else if (fault.moment == Moment::kDuring) {
      // A frozen replica holds up the transfer for as long as the test likes.
      job_.replica->Tell("stall", kLarge);
      sums_ = StartSums(job_.groups, kLarge, options, fault.memory);
      ASSERT_TRUE(Eventually([&] { return IsFrozen(job_.replica->pid()); }));
      for (const Sum& sum : sums_) ASSERT_FALSE(sum.future().done());
    } else {
      job_.replica->Tell("sum", kLarge);
      for (const Sum& sum : StartSums(job_.groups, kLarge))
        ASSERT_OK(sum.Wait());
      ASSERT_OK(job_.replica->Answer().status());
    }
  }

  void Strike() {
    const Fault& fault = GetParam();
    const int worker = fault.victim == Victim::kDaemon ? 1 : kResolver;
    if (fault.victim == Victim::kReplica) {
      fault.blow == Blow::kKill ? job_.replica->Kill()
                                : Freeze(job_.replica->pid());
      return;
    }
    fault.blow == Blow::kKill ? job_.testbed.Kill(worker)
                              : Freeze(job_.testbed.pid(worker));
    Thaw(job_.replica->pid());
    if (fault.moment != Moment::kDuring) {
      job_.replica->Tell("sum",
                         fault.moment == Moment::kBefore ? kLarge : kMedium);
    }
  }

  Job job_{{.devices = {1, 2, 1},
            .transport = GetParam().transport,
            .separate_resolver = true,
            .heartbeat_timeout = kHeartbeat},
           2};
  std::deque<Sum> sums_;
};

TEST_P(Faults, EveryReplicaLearnsWhoIsAtFault) {
  const Fault& fault = GetParam();
  // A frozen replica on the daemon's host is known to live, and so is absent.
  // One that is elsewhere might as well be cut off.
  const bool frozen =
      fault.victim == Victim::kReplica && fault.blow == Blow::kFreeze;
  const bool absent = frozen && fault.transport != Transport::kGrpc;
  const CallOptions options = {.timeout = absent ? kTimeout : kPatience};
  ASSERT_NO_FATAL_FAILURE(Approach(options));
  const Stopwatch since_blow;
  Strike();
  if (fault.moment == Moment::kAfter)
    sums_ = StartSums(job_.groups, kMedium, options);

  if (fault.victim == Victim::kResolverAlone) {
    for (const Sum& sum : sums_) EXPECT_OK(sum.Wait());
    EXPECT_OK(job_.replica->Answer().status());
    return job_.ExpectWorking();
  }

  std::vector<absl::Status> errors;
  for (const Sum& sum : sums_) errors.push_back(sum.future().Wait());
  if (fault.victim == Victim::kDaemon) {
    EXPECT_EQ(job_.replica->Answer().status().code(), Code::kUnavailable);
  }
  const absl::Duration silence = absent ? kTimeout
                                 : fault.blow == Blow::kFreeze
                                     ? kHeartbeat
                                     : absl::ZeroDuration();
  EXPECT_LT(since_blow.elapsed(), silence + kNotice);

  const Code code = absent ? Code::kDeadlineExceeded : Code::kUnavailable;
  const std::vector<int> ranks =
      fault.victim == Victim::kDaemon ? std::vector{1, 2} : std::vector{2};
  for (size_t i = 0; i < sums_.size(); ++i) {
    SCOPED_TRACE(absl::StrCat("on rank ", job_.groups[i].rank()));
    Mark(sums_[i].output());
    EXPECT_TRUE(Failed(errors[i], code, ranks, {"worker:1"}));
    EXPECT_TRUE(Failed(job_.groups[i].Barrier(), code, ranks));
  }

  // Whatever was frozen gets its chance to write where it no longer may.
  if (fault.victim == Victim::kDaemon && fault.blow == Blow::kFreeze) {
    Thaw(job_.testbed.pid(1));
  }
  if (frozen) {
    Thaw(job_.replica->pid());
    if (fault.moment != Moment::kDuring) job_.replica->Tell("sum", kSmall);
    EXPECT_EQ(job_.replica->Answer().status().code(), code);
  }
  job_.testbed.Stop();
  for (const Sum& sum : sums_) EXPECT_TRUE(IsMarked(sum.output()));
}

INSTANTIATE_TEST_SUITE_P(Failure, Faults, testing::ValuesIn(AllFaults()),
                         NameFault);

TEST(Failure, ADaemonThatThawsCannotWriteToSharedMemory) {
  Testbed testbed({.devices = {2},
                   .transport = Transport::kSharedMemory,
                   .heartbeat_timeout = kHeartbeat});
  Groups groups = testbed.Connect();
  const std::deque<Sum> sums =
      StartSums(groups, 2 * kLarge, {}, Memory::kShared);
  const volatile uint32_t* output = sums[0].output().values<uint32_t>().data();
  ASSERT_TRUE(Eventually([&] { return output[0] != 0; }));
  Freeze(testbed.pid(0));
  ASSERT_TRUE(output[2 * kLarge - 1] == 0) << "The daemon froze too late.";
  for (const Sum& sum : sums) {
    EXPECT_EQ(sum.Wait().code(), Code::kUnavailable);
    Mark(sum.output());
  }
  testbed.Stop();
  for (const Sum& sum : sums) EXPECT_TRUE(IsMarked(sum.output()));
}

TEST(Failure, TheFirstWorkerDiesWithTheResolverInIt) {
  Testbed testbed({.devices = {2, 1, 1}});
  Groups groups = testbed.Connect();
  const Sum third(groups[2], kSmall);
  const Sum fourth(groups[3], kSmall);
  const Stopwatch stopwatch;
  testbed.Kill(0);
  EXPECT_TRUE(Failed(third.Wait(), Code::kUnavailable, {0, 1}, {"worker:0"}));
  EXPECT_TRUE(Failed(fourth.Wait(), Code::kUnavailable, {0, 1}, {"worker:0"}));
  EXPECT_LT(stopwatch.elapsed(), kNotice);
}

// The two slow defaults share a test, so that their waits overlap.
TEST(Failure, ByDefaultAFreezeShowsIn5SecondsAndAWaitIsLoggedAfter10) {
  Job waiting({.devices = {1, 1}}, 0);
  waiting.replica->Tell("sum", kSmall);
  const Stopwatch since_call;

  const Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  const Stopwatch since_freeze;
  Freeze(testbed.pid(1));
  EXPECT_TRUE(Failed(groups[0].Barrier(), Code::kUnavailable, {1}));
  EXPECT_GT(since_freeze.elapsed(), absl::Seconds(3));
  EXPECT_LT(since_freeze.elapsed(), absl::Seconds(5) + kNotice);

  EXPECT_TRUE(waiting.replica->AwaitLog("rank 1"));
  EXPECT_GT(since_call.elapsed(), absl::Seconds(9.9));
  EXPECT_LT(since_call.elapsed(), absl::Seconds(10) + kNotice);
  EXPECT_OK(Sum(waiting.groups[0], kSmall).Wait());
  EXPECT_OK(waiting.replica->Answer().status());
}

TEST(Failure, ATimeoutNamesOnlyTheAbsentReplicaAndItsLastCall) {
  const Testbed testbed({.devices = {1, 2, 1}});
  Groups groups = testbed.Connect();
  OnEach(groups, [](Group& group) {
    ASSERT_OK(Sum(group, kSmall, {.name = "loss"}).Wait());
    if (group.rank() == 2) return;
    // The first deadline to pass ends the call for all.
    const Stopwatch stopwatch;
    EXPECT_TRUE(Failed(
        group.Barrier({.timeout = group.rank() == 3 ? kTimeout : kPatience}),
        Code::kDeadlineExceeded, {2},
        {"barrier #2", "all_reduce #1 \"loss\""}));
    EXPECT_GT(stopwatch.elapsed(), kTimeout * 0.9);
    EXPECT_LT(stopwatch.elapsed(), kTimeout + kNotice);
  });
  EXPECT_TRUE(Failed(groups[2].Barrier(), Code::kDeadlineExceeded, {2}));
}

TEST(Failure, AReplicaThatStopsAStepEarlyIsNamedAtOnce) {
  for (const bool closes : {true, false}) {
    Job job({.devices = {2, 1}}, 0);
    for (int step = 1; step <= 10; ++step) {
      job.replica->Tell(step < 10 || closes ? "sum" : "last", step);
    }
    job.replica->CloseInput();
    OnEach(job.groups, [](Group& group) {
      for (int step = 1; step <= 10; ++step) ASSERT_OK(Sum(group, step).Wait());
      const Stopwatch stopwatch;
      EXPECT_TRUE(Failed(Sum(group, 11).Wait(), Code::kUnavailable, {0},
                         {"after its 10th call"}));
      EXPECT_LT(stopwatch.elapsed(), kNotice);
    });
  }
}

TEST(Failure, AnExitStraightAfterTheLastCallFailsNobody) {
  const Testbed testbed({.devices = {1, 2, 1}});
  for (int round = 0; round < 16; ++round) {
    const int rank = round % 4;
    const int64_t count = round < 8 ? kSmall : 4 * kMedium;
    Replica replica(testbed.OptionsFor(rank));
    replica.Tell("last", count);
    Groups groups = testbed.Connect({rank});
    OnEach(groups, [&](Group& group) {
      EXPECT_OK(Sum(group, count).Wait());
      group.Close();
    });
    EXPECT_EQ(replica.End(), "exit 0");
  }
}

TEST(Failure, ASlowWorkerFinishesTheLastCallAfterItsPeerHasGone) {
  Job job({.devices = {1, 1}}, 0);
  const Sum slow(job.groups[0], kSmall);
  job.testbed.AwaitCall(1, /*worker=*/0);
  Freeze(job.testbed.pid(1));
  job.replica->Tell("last", kSmall);
  EXPECT_EQ(job.replica->End(), "exit 0");
  kill(job.testbed.pid(0), SIGTERM);
  Thaw(job.testbed.pid(1));
  EXPECT_OK(slow.Wait());
}

TEST(Failure, CancelAbortAndCloseEndEveryCallAtOnce) {
  struct Row {
    void (*act)(Group& group, const Sum& sum);
    Code code;
    std::string text;
  };
  const std::vector<Row> rows = {
      {[](Group&, const Sum& sum) { sum.future().Cancel(); }, Code::kCancelled,
       "cancel"},
      {[](Group& group, const Sum&) { group.Abort("the loss is NaN"); },
       Code::kCancelled, "the loss is NaN"},
      {[](Group& group, const Sum&) { group.Close(); }, Code::kUnavailable,
       "left"}};
  for (const Row& row : rows) {
    for (const int rank : {0, 1}) {
      SCOPED_TRACE(absl::StrCat(row.text, " on rank ", rank));
      // Rank 0 acts during the roll call, and rank 1 during the transfer.
      Job job({.devices = {2, 1, 1}}, 3);
      if (rank == 1) job.replica->Tell("stall", kLarge);
      const std::deque<Sum> sums =
          StartSums(job.groups, rank == 1 ? kLarge : kSmall);
      ASSERT_TRUE(rank == 0 ||
                  Eventually([&] { return IsFrozen(job.replica->pid()); }));
      const Stopwatch stopwatch;
      row.act(job.groups[rank], sums[rank]);
      for (int i = 0; i < 3; ++i) {
        const absl::Status status = sums[i].Wait();
        if (i == rank && row.code == Code::kUnavailable) {
          EXPECT_FALSE(status.ok());
          EXPECT_EQ(job.groups[i].Barrier().code(), Code::kFailedPrecondition);
        } else {
          EXPECT_TRUE(Failed(status, row.code, {rank}, {row.text}));
        }
      }
      EXPECT_LT(stopwatch.elapsed(), kNotice);

      // The first cause wins.
      job.groups[2].Abort("an afterthought");
      EXPECT_TRUE(
          Failed(job.groups[2].Barrier(), row.code, {rank}, {row.text}));
    }
  }
}

TEST(Failure, ALongTransferIsNoDeath) {
  // Tiny segments keep the daemons and their links as busy as they can be.
  const absl::Duration heartbeat = kHeartbeat / 2;
  const Testbed testbed({.devices = {1, 1},
                         .heartbeat_timeout = heartbeat,
                         .tuning = {.segment_bytes = 256}});
  Groups groups = testbed.Connect();
  absl::Duration longest;
  for (int64_t count = kMedium; longest < 2 * heartbeat; count *= 2) {
    const std::deque<Sum> sums = StartSums(groups, count);
    const Stopwatch stopwatch;
    for (const Sum& sum : sums) ASSERT_OK(sum.Wait());
    longest = stopwatch.elapsed();
  }
}

}  // namespace
}  // namespace muster::test
