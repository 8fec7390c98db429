// Runs a cluster for long, checks every result, and fails unless the memory and
// the descriptors of its daemons and replicas stay flat.

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <deque>
#include <iostream>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "tests/support/process.h"
#include "tests/support/testbed.h"

ABSL_FLAG(int64_t, calls, 1'000'000, "Calls to make, each with a fresh key");
ABSL_FLAG(int64_t, cycles, 200,
          "Times to kill a replica or a worker, and take it back");
ABSL_FLAG(int64_t, jobs, 10'000, "Jobs to run in turn");

namespace muster::test {
namespace {

// Compares what some processes hold after a first quarter of the work, which
// fills their caches and pools, with what they hold at the end.
class Watch {
 public:
  explicit Watch(const std::vector<std::pair<std::string, pid_t>>& processes) {
    for (const auto& [name, pid] : processes) {
      watched_.push_back({name, pid, Resident(pid), CountDescriptors(pid)});
    }
  }

  void ExpectFlat() const {
    // Room for the allocator to settle. Over the full run it is 6 bytes a call.
    constexpr int64_t kAllowance = int64_t{4} << 20;
    for (const Watched& before : watched_) {
      // A daemon closes a connection a moment after its other end has gone.
      EXPECT_TRUE(Eventually([&] {
        return CountDescriptors(before.pid) <= before.descriptors;
      })) << before.name;
      const int64_t memory = Resident(before.pid);
      std::cout << absl::StrFormat(
          "%-9s %6d to %6d KiB, %3d to %3d descriptors\n", before.name,
          before.memory >> 10, memory >> 10, before.descriptors,
          CountDescriptors(before.pid));
      // AddressSanitizer holds freed memory back, and finds leaks by itself.
      if (kSanitized) continue;
      EXPECT_LT(memory - before.memory, kAllowance) << before.name;
    }
  }

 private:
  struct Watched {
    std::string name;
    pid_t pid;
    int64_t memory;
    int descriptors;
  };

  static int64_t Resident(pid_t pid) {
    return MemoryOf(pid, "RssAnon") + MemoryOf(pid, "RssShmem");
  }

  std::vector<Watched> watched_;
};

// One in a thousand is too large to go inline, and half of those
// are in shared buffers that are made for them.
void MakeCalls(Groups& groups, int64_t first_key, int64_t end_key) {
  constexpr size_t kInFlight = 32;
  OnEach(groups, [&](Group& group) {
    std::deque<Sum> sums;
    for (int64_t key = first_key; key < end_key; ++key) {
      sums.emplace_back(group, key % 1000 == 0 ? 40'000 : key % 61,
                        CallOptions{.key = key},
                        key % 2000 == 0 ? Memory::kShared : Memory::kPlain);
      for (; sums.size() > (key + 1 < end_key ? kInFlight : 0);
           sums.pop_front()) {
        ASSERT_OK(sums.front().Wait()) << "near key " << key;
      }
    }
  });
}

TEST(Soak, CallsWithFreshKeys) {
  const int64_t calls = absl::GetFlag(FLAGS_calls);
  const Testbed testbed({.devices = {2, 1}});
  Groups groups = testbed.Connect();
  ASSERT_NO_FATAL_FAILURE(MakeCalls(groups, 0, calls / 4));
  const Watch watch({{"worker:0", testbed.pid(0)},
                     {"worker:1", testbed.pid(1)},
                     {"replicas", getpid()}});
  MakeCalls(groups, calls / 4, calls);
  watch.ExpectFlat();
}

// Rank 2 shares worker 1 with a survivor, and rank 3 has worker 2 to itself.
class Churn {
 public:
  Churn() {
    for (const int rank : {2, 3})
      EXPECT_EQ(replicas_[rank - 2]->Answer().value(), rank);
  }

  const Testbed& testbed() const { return testbed_; }

  void RunCycle(int64_t cycle) {
    const bool whole_worker = cycle % 2 == 1;
    const int rank = whole_worker ? 3 : 2;
    std::optional<Replica>& victim = replicas_[rank - 2];
    Replica& bystander = *replicas_[3 - rank];

    const std::deque<Sum> doomed =
        StartSums(groups_, kCount, {}, Memory::kShared);
    bystander.Tell("sum", kCount);
    if (whole_worker) testbed_.Kill(2);
    victim->Kill();
    for (const Sum& sum : doomed)
      EXPECT_TRUE(Failed(sum.Wait(), Code::kUnavailable, {rank}));
    EXPECT_TRUE(
        Failed(bystander.Answer().status(), Code::kUnavailable, {rank}));
    bystander.Tell("reform", 3);
    Step(3, {&bystander});

    if (whole_worker) testbed_.Restart(2);
    ConnectOptions options = testbed_.OptionsFor(rank);
    options.shared_memory = cycle % 4 < 2;
    victim.emplace(options);
    bystander.Tell("reform", 4);
    Step(4, {&bystander, &*victim});
  }

 private:
  static constexpr int64_t kCount = 40'000;

  // Reforms into a group of `size`, which then reduces and commits.
  void Step(int size, const std::vector<Replica*>& replicas) {
    for (Replica* replica : replicas) {
      replica->Tell("sum", kCount);
      replica->Tell("commit", 1);
    }
    OnEach(groups_, [&](Group& group) {
      EXPECT_EQ(group.Reform({.min_size = size}).value(), steps_);
      EXPECT_EQ(group.size(), size);
      EXPECT_OK(Sum(group, kCount).Wait());
      EXPECT_TRUE(group.Commit(true).value());
    });
    ++steps_;
    for (Replica* replica : replicas) {
      EXPECT_OK(replica->Answer().status());
      EXPECT_OK(replica->Answer().status());
      EXPECT_EQ(replica->Answer().value(), 1);
    }
  }

  Testbed testbed_{{.devices = {1, 2, 1}, .separate_resolver = true}};
  std::optional<Replica> replicas_[2] = {
      std::optional<Replica>(testbed_.OptionsFor(2)),
      std::optional<Replica>(testbed_.OptionsFor(3))};
  Groups groups_ = testbed_.Connect({2, 3});
  int64_t steps_ = 0;
};

TEST(Soak, KillAndRejoin) {
  // A round of four cycles loses each victim once on each transport, and so
  // ends with the same connections as the round before.
  const int64_t rounds = (absl::GetFlag(FLAGS_cycles) + 3) / 4;
  const int64_t first_rounds = (rounds + 3) / 4;
  Churn churn;
  const auto run = [&](int64_t count) {
    for (int64_t cycle = 0; cycle < 4 * count && !HasFailure(); ++cycle)
      churn.RunCycle(cycle);
  };
  run(first_rounds);
  const Watch watch({{"resolver", churn.testbed().pid(kResolver)},
                     {"worker:0", churn.testbed().pid(0)},
                     {"worker:1", churn.testbed().pid(1)},
                     {"survivors", getpid()}});
  run(rounds - first_rounds);
  watch.ExpectFlat();
}

// Half of them have one name, and each of the others a new one.
TEST(Soak, JobsInTurn) {
  const int64_t jobs = absl::GetFlag(FLAGS_jobs);
  const Testbed testbed({.devices = {2, 2}});
  const auto run = [&](int64_t first, int64_t end) {
    for (int64_t job = first; job < end && !HasFailure(); ++job) {
      const ConnectOptions options = {
          .job = absl::StrCat("job-", job % 2 * job), .size = 2};
      Groups groups = JoinAll({testbed.At(0, options), testbed.At(1, options)});
      EXPECT_EQ(groups[0].epoch(), 1);
      // Two, so that the first quarter fills the daemons' record of calls.
      for (int call = 0; call < 2; ++call) {
        for (const Sum& sum : StartSums(groups, kSmall)) EXPECT_OK(sum.Wait());
      }
    }
  };
  run(0, jobs / 4);
  const Watch watch({{"worker:0", testbed.pid(0)},
                     {"worker:1", testbed.pid(1)},
                     {"replicas", getpid()}});
  run(jobs / 4, jobs);
  watch.ExpectFlat();
}

TEST(Soak, TwentyJobsWhileOneIsKilled) {
  constexpr int kJobs = 20;
  const Testbed testbed({.devices = {kJobs + 1, kJobs + 1}});
  std::atomic<bool> over = false;
  std::vector<std::jthread> bystanders;
  for (int job = 1; job < kJobs; ++job) {
    const ConnectOptions options = {.job = absl::StrCat("job-", job),
                                    .size = 2};
    bystanders.emplace_back(
        [&, groups = JoinAll(
                {testbed.At(0, options), testbed.At(1, options)})]() mutable {
          for (int64_t call = 0; !over; ++call) {
            for (const Sum& sum :
                 StartSums(groups, call % 50 == 0 ? kMedium : kSmall))
              ASSERT_OK(sum.Wait());
          }
        });
  }
  const absl::Cleanup stop = [&] { over = true; };
  for (int64_t cycle = 0; cycle < absl::GetFlag(FLAGS_cycles) && !HasFailure();
       ++cycle) {
    Replica victim(testbed.At(1, {}), {"MUSTER_JOB=victim"});
    Group survivor =
        Group::Connect(testbed.At(0, {.job = "victim", .size = 2})).value();
    EXPECT_EQ(victim.Answer().value(), 1);
    victim.Tell("sum", kMedium);
    EXPECT_OK(Sum(survivor, kMedium).Wait());
    const Sum doomed(survivor, kMedium);
    victim.Kill();
    EXPECT_TRUE(Failed(doomed.Wait(), Code::kUnavailable, {1}));
  }
}

}  // namespace
}  // namespace muster::test

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  if (absl::ParseCommandLine(argc, argv).size() > 1 ||
      absl::GetFlag(FLAGS_calls) < 0 || absl::GetFlag(FLAGS_cycles) < 0 ||
      absl::GetFlag(FLAGS_jobs) < 0) {
    std::cerr << "Usage: soak [--calls=N] [--cycles=N] [--jobs=N]\n";
    return 2;
  }
  return RUN_ALL_TESTS();
}
