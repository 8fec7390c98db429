// Runs the simulator over many seeds.
//
//   MUSTER_SIM_SEED=N   runs that seed alone, and prints its trace. Name the
//                       test with --gtest_filter, as a failure's message does.
//   MUSTER_SIM_SCALE=N  runs N times as many seeds.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <variant>

#include "absl/strings/numbers.h"
#include "tests/sim/families.h"
#include "tests/sim/scenario.h"
#include "tests/sim/simulation.h"

namespace muster::sim {
namespace {

namespace c = collectives;

std::optional<uint64_t> Setting(const char* name) {
  const char* text = std::getenv(name);
  if (text == nullptr) return std::nullopt;
  uint64_t value = 0;
  EXPECT_TRUE(absl::SimpleAtoi(text, &value)) << name << " is no number";
  return value;
}

uint64_t Scaled(uint64_t count) {
  return count * Setting("MUSTER_SIM_SCALE").value_or(1);
}

// Runs seeds of one family, and adds up what happened in them.
class Campaign {
 public:
  explicit Campaign(Family family) : family_(std::move(family)) {
    if (replay_) Judge(*replay_, &std::cout);
  }

  void Run(uint64_t first, uint64_t count) {
    for (uint64_t seed = first; seed < first + count && !replay_; ++seed) {
      Judge(seed, nullptr);
    }
  }

  // Guards against faults that miss, and scripts that never get going.
  void ExpectSome(std::initializer_list<int Tally::*> counts) const {
    for (int Tally::*count : counts) {
      int64_t sum = 0;
      for (const Tally& tally : tallies_) sum += tally.*count;
      EXPECT_TRUE(replay_ || sum > 0) << "in " << tallies_.size() << " runs";
    }
  }

 private:
  void Judge(uint64_t seed, std::ostream* trace) {
    constexpr int kMostReports = 3;
    const Scenario scenario = family_(seed);
    const Findings findings = Simulate(scenario, trace);
    tallies_.push_back(findings.tally);
    const std::string& violation = findings.violation;
    if (violation.empty() ||
        ++reports_[violation.substr(0, violation.find(':'))] > kMostReports) {
      return;
    }
    ADD_FAILURE()
        << violation << "\n"
        << scenario.ToString() << "\nReplay: MUSTER_SIM_SEED=" << seed
        << " build/tests/sim_test --gtest_filter=Sim."
        << testing::UnitTest::GetInstance()->current_test_info()->name();
  }

  const Family family_;
  const std::optional<uint64_t> replay_ = Setting("MUSTER_SIM_SEED");
  std::vector<Tally> tallies_;
  std::map<std::string, int> reports_;  // By kind of violation.
};

TEST(Sim, NoCallFailsWithoutAFault) {
  Campaign campaign(Small);
  campaign.Run(0, Scaled(1000));
  campaign.ExpectSome({&Tally::results, &Tally::mismatches});
}

TEST(Sim, EveryFaultAtEveryMessage) {
  // A seed's decimal digits are the job, two for the fault, and four for the
  // message.
  constexpr uint64_t kPerFault = 10000;
  constexpr uint64_t kPerJob = 100 * kPerFault;
  const auto job_of = [](uint64_t job) {
    Scenario scenario;
    scenario.seed = job;
    scenario.devices = {1, 2, 1};
    scenario.resolver_alone = job % 2 == 0;
    scenario.tuning = {.segment_bytes = 32, .inline_bytes = 128};
    scenario.steps = 2;
    scenario.most_length = 12;
    return scenario;
  };
  Campaign campaign([&](uint64_t seed) {
    Scenario scenario = job_of(seed / kPerJob);
    const uint64_t fault = seed % kPerJob / kPerFault;
    Random random(seed);
    scenario.faults = {
        MakeFault(scenario, static_cast<Fault::Kind>(fault % Fault::kKinds),
                  static_cast<Fault::Length>(fault / Fault::kKinds),
                  static_cast<int64_t>(seed % kPerFault), random)};
    return scenario;
  });
  for (uint64_t job = 0; job < Scaled(2); ++job) {
    const int64_t messages = Simulate(job_of(job)).messages;
    ASSERT_LT(messages, kPerFault);
    for (int fault = 0; fault < Fault::kKinds * Fault::kLengths; ++fault) {
      campaign.Run(job * kPerJob + fault * kPerFault + 1, messages);
    }
  }
  // Few jobs have a daemon that wakes just as its first epoch begins.
  constexpr int kLongFreeze =
      static_cast<int>(Fault::Kind::kFreezeDaemon) +
      static_cast<int>(Fault::Length::kLong) * Fault::kKinds;
  for (uint64_t job = Scaled(2); job < Scaled(20); ++job)
    campaign.Run(job * kPerJob + kLongFreeze * kPerFault + 1, 50);
  campaign.ExpectSome({&Tally::failures, &Tally::timeouts, &Tally::rejoins,
                       &Tally::late_verdicts});
}

TEST(Sim, EveryFaultAtEveryFrameOfATree) {
  // Of three levels. A seed's digits are the fault, and four for the message.
  Scenario job;
  job.devices = {1, 1, 2, 1, 1};
  job.tuning = {.segment_bytes = 32, .inline_bytes = 256, .fan_out = 2};
  job.most_length = 6;
  job.lazy_links = true;
  Campaign campaign([&](uint64_t seed) {
    Scenario scenario = job;
    Random random(seed);
    scenario.faults = {MakeFault(
        scenario, static_cast<Fault::Kind>(seed / 10000 % Fault::kKinds),
        static_cast<Fault::Length>(random.Below(Fault::kLengths)),
        static_cast<int64_t>(seed % 10000), random)};
    return scenario;
  });
  const int64_t messages = Simulate(job).messages;
  for (uint64_t fault = 0; fault < Scaled(Fault::kKinds); ++fault)
    campaign.Run(fault * 10000 + 1, messages);
  campaign.ExpectSome({&Tally::failures, &Tally::timeouts, &Tally::rejoins});
}

TEST(Sim, OneFaultAtRandom) {
  Campaign campaign(WithOneFault);
  campaign.Run(0, Scaled(1500));
  campaign.ExpectSome({&Tally::failures, &Tally::timeouts, &Tally::rejoins});
}

TEST(Sim, OneConnectionStalls) {
  Campaign campaign([](uint64_t seed) {
    Scenario scenario = RandomScenario(seed, 2 + static_cast<int>(seed % 4));
    Random random(~seed);
    const auto length =
        static_cast<Fault::Length>(random.Below(Fault::kLengths));
    const int64_t at_message = 1 + random.Below(Simulate(scenario).messages);
    scenario.faults = {
        MakeFault(scenario, Fault::Kind::kStall, length, at_message, random)};
    return scenario;
  });
  campaign.Run(0, Scaled(600));
  campaign.ExpectSome({&Tally::results, &Tally::failures});
}

TEST(Sim, SeveralFaultsAtRandom) {
  Campaign campaign([](uint64_t seed) {
    return WithFaults(Small(seed), 2 + static_cast<int>(seed / 6 % 3));
  });
  campaign.Run(0, Scaled(500));
  campaign.ExpectSome({&Tally::failures, &Tally::timeouts, &Tally::rejoins});
}

Scenario WithJobs(uint64_t seed) {
  Scenario scenario = RandomScenario(seed, 1 + static_cast<int>(seed % 4));
  Random random(Mix(seed, 1));
  scenario.named_jobs = 2 + random.Below(3);
  scenario.any_order = !random.OneIn(3);
  scenario.subgroups = random.OneIn(3);
  scenario.evictions = scenario.min_size > 0 && random.OneIn(2);
  return scenario;
}

TEST(Sim, JobsShareDaemonsAndNoFailure) {
  Campaign campaign([](uint64_t seed) {
    return WithFaults(WithJobs(seed), static_cast<int>(seed / 4 % 4));
  });
  campaign.Run(0, Scaled(700));
  campaign.ExpectSome(
      {&Tally::failures, &Tally::timeouts, &Tally::rejoins, &Tally::evictions});
}

TEST(Sim, JobsStartSmallAndGrow) {
  Campaign campaign([](uint64_t seed) {
    Scenario scenario = WithJobs(seed);
    scenario.min_size = std::max(scenario.min_size, 1);
    scenario.start_small = true;
    return WithFaults(scenario, static_cast<int>(seed / 4 % 3));
  });
  campaign.Run(0, Scaled(300));
  campaign.ExpectSome(
      {&Tally::small_starts, &Tally::rejoins, &Tally::failures});
}

Scenario WithEtcd(uint64_t seed) {
  Scenario scenario = RandomScenario(seed, 2 + static_cast<int>(seed % 4));
  scenario.etcd = true;
  scenario.named_jobs = Random(Mix(seed, 2)).Pick({0, 0, 1, 3});
  return scenario;
}

TEST(Sim, TheResolverFailsOver) {
  Campaign campaign([](uint64_t seed) {
    return WithFaults(WithEtcd(seed), static_cast<int>(seed / 4 % 5));
  });
  campaign.Run(0, Scaled(800));
  campaign.ExpectSome({&Tally::first_elections, &Tally::failovers,
                       &Tally::depositions, &Tally::rejoins});
}

// A seed's decimal digits are the worker, the fault, and four for the message.
Scenario WithLostWorker(uint64_t seed) {
  using Kind = Fault::Kind;
  Scenario scenario;
  scenario.devices = {1, 2, 1};
  scenario.etcd = true;
  scenario.steps = 2;
  scenario.most_length = 4;
  Random random(seed);
  Fault fault = MakeFault(scenario,
                          std::array{Kind::kCrashDaemon, Kind::kFreezeDaemon,
                                     Kind::kIsolate}[seed / 10000 % 10],
                          Fault::Length::kEndless,
                          static_cast<int64_t>(seed % 10000), random);
  fault.host = static_cast<int>(seed / 100000);
  scenario.faults = {fault};
  return scenario;
}

TEST(Sim, AnyWorkerMayBeLostAtAnyMessageWithEtcd) {
  Campaign campaign(WithLostWorker);
  const int64_t messages = Simulate(WithLostWorker(0)).messages;
  for (int worker = 0; worker < 3; ++worker) {
    for (int fault = 0; fault < 3; ++fault)
      campaign.Run(worker * 100000 + fault * 10000 + 1, messages);
  }
  campaign.ExpectSome({&Tally::failovers, &Tally::depositions});
}

TEST(Sim, FailoverNeedsTheStoredViews) {
  int stalls = 0;
  for (uint64_t worker = 0; worker < 3; ++worker) {
    Scenario scenario = WithLostWorker(worker * 100000);
    scenario.faults[0].at_message = Simulate(scenario).messages * 3 / 4;
    scenario.tap.etcd_forgets = true;
    stalls += Simulate(scenario).violation.starts_with("No recovery");
  }
  EXPECT_EQ(stalls, 1);
}

TEST(Sim, SubgroupsAcrossEpochs) {
  Campaign campaign([](uint64_t seed) {
    Scenario scenario = Small(seed);
    scenario.subgroups = true;
    return WithFaults(scenario, static_cast<int>(seed / 6 % 3));
  });
  campaign.Run(0, Scaled(400));
  // Here a worker makes a subgroup with peers that have given it up.
  campaign.Run(2302, 1);
  campaign.ExpectSome(
      {&Tally::subgroup_failures, &Tally::refused_subgroups, &Tally::rejoins});
}

TEST(Sim, ChecksAndWatchers) {
  Campaign campaign(WithDelegates);
  campaign.Run(0, Scaled(900));
  campaign.ExpectSome({&Tally::finished_checks, &Tally::overdue_checks,
                       &Tally::broken_by_mismatch, &Tally::all_heard});
}

TEST(Sim, InterruptedReforms) {
  Campaign campaign([](uint64_t seed) {
    Scenario scenario = Small(seed);
    scenario.interruptions = true;
    return WithFaults(scenario, 1);
  });
  campaign.Run(0, Scaled(300));
  campaign.ExpectSome({&Tally::repeated_reforms, &Tally::rejoins});
}

TEST(Sim, TheFirstCauseWinsAmongSends) {
  Campaign campaign(Ring);
  campaign.Run(0, Scaled(600));
  campaign.ExpectSome(
      {&Tally::quits_with_sends, &Tally::relayed_causes, &Tally::timeouts});
}

TEST(Sim, TheFirstCauseWinsAmongSubgroups) {
  Campaign campaign(Overlapping);
  campaign.Run(0, Scaled(600));
  campaign.ExpectSome({&Tally::subgroup_failures, &Tally::refused_subgroups,
                       &Tally::relayed_causes, &Tally::timeouts});
}

TEST(Sim, TheFirstCauseWinsInPlace) {
  Campaign campaign([](uint64_t seed) {
    Scenario scenario = RandomScenario(seed, 1);
    scenario.devices = {2 + static_cast<int>(seed % 3)};
    // A call in place then takes several turns.
    scenario.tuning = {.segment_bytes = 16, .inline_bytes = 0};
    scenario.most_length = 600;
    scenario.steps = 2;
    scenario.latency = absl::Microseconds(2);
    scenario.subgroups = seed / 3 % 2 == 0;
    scenario.rings = seed / 6 % 2 == 0;
    return Fragile(scenario);
  });
  campaign.Run(0, Scaled(400));
  campaign.ExpectSome({&Tally::in_place, &Tally::in_place_failures});
}

TEST(Sim, ReplicasFoldUnderFaults) {
  Campaign campaign([](uint64_t seed) {
    Scenario scenario = RandomScenario(seed, 1);
    scenario.devices = {2 + static_cast<int>(seed % 4)};
    scenario.replicas_fold = true;
    // A call then takes many turns.
    scenario.tuning = {.segment_bytes = 16, .inline_bytes = 0};
    scenario.most_length = 600;
    scenario.steps = 6;
    scenario.pause = absl::ZeroDuration();
    scenario.stagger = absl::ZeroDuration();
    scenario.subgroups = seed / 4 % 2 == 0;
    // One worker sends few messages, so the faults are spread over time.
    scenario = WithFaults(scenario, 2);
    Random random(seed);
    for (Fault& fault : scenario.faults)
      fault.delay = random.UpTo(1000 * scenario.latency);
    return scenario;
  });
  campaign.Run(0, Scaled(200));
  campaign.ExpectSome({&Tally::folded, &Tally::fold_failures, &Tally::rejoins});
}

TEST(Sim, AWorkerThatWakesInTimeDoesNotBlameItself) {
  Campaign campaign([](uint64_t seed) {
    const int workers = 2 + static_cast<int>(seed % 3);
    Scenario scenario = RandomScenario(seed, workers);
    scenario.fragile = true;
    scenario.min_size = 0;
    scenario.stagger = absl::ZeroDuration();
    scenario.pause = absl::Milliseconds(300);
    scenario.steps = 30;
    scenario.tuning.fan_out = workers;
    scenario.script = Script{.operations = {Operation()}};
    Random random(~seed);
    const int64_t messages = Simulate(scenario).messages;
    // Its last row to each is at most a step old, and so it is never given up.
    const Fault stop{
        .kind = Fault::Kind::kFreezeDaemon,
        .at_message = messages / 4 + random.Below(messages / 4),
        .lasts = absl::Seconds(4) + random.UpTo(absl::Seconds(0.4)),
        .blameless = true};
    // Of two workers, the one that dies must have had time to answer.
    const absl::Duration least = absl::Seconds(workers == 2 ? 0.2 : 0);
    const Fault death{
        .kind = Fault::Kind::kCrashDaemon,
        .at_message = stop.at_message,
        .host = 1,
        .delay = stop.lasts + least +
                 random.UpTo(absl::Seconds(seed % 2 == 0 ? 0.8 : 0.001))};
    scenario.faults = {stop, death};
    return scenario;
  });
  campaign.Run(0, Scaled(120));
  campaign.ExpectSome({&Tally::failures});
}

// A seed's last four digits are the number of workers.
Scenario Large(uint64_t seed) {
  const auto workers = static_cast<int>(seed % 10000);
  Scenario scenario = RandomScenario(seed, workers);
  scenario.stagger = absl::ZeroDuration();
  scenario.min_size = workers / 2;
  // Making the links takes two messages from each worker to each other.
  const int64_t pairs = int64_t{workers} * (workers - 1);
  Random random(~seed);
  const int64_t at_message = 2 * pairs + random.Below(pairs);
  scenario.faults = {RandomFault(scenario, at_message, random)};
  return scenario;
}

TEST(Sim, LargeGroups) {
  Campaign campaign(Large);
  for (const auto& [workers, runs] :
       {std::pair(16, 24), {33, 8}, {64, 3}, {128, 1}, {256, 1}}) {
    for (uint64_t run = 0; run < Scaled(runs); ++run) {
      campaign.Run(run * 10000 + workers, 1);
    }
  }
  campaign.ExpectSome({&Tally::results, &Tally::failures});
}

// The suite `large` runs it.
TEST(Sim, AThousandWorkers) {
  constexpr int kWorkers = 1024;
  Campaign campaign([](uint64_t seed) {
    Scenario scenario = RandomScenario(seed, kWorkers);
    scenario.stagger = scenario.lag = absl::ZeroDuration();
    scenario.pause = absl::Milliseconds(100);
    scenario.min_size = kWorkers / 2;
    scenario.lazy_links = true;
    scenario.tuning = {};
    // An input that is not inline would have every worker dial every other.
    scenario.script =
        Script{.operations = {{.collective = c::Collective::kAllReduce,
                               .lengths = std::vector<int64_t>(kWorkers, 2)}}};
    // Nearly all messages make the links, so the fault is placed by its time.
    Random random(~seed);
    const auto kind = static_cast<Fault::Kind>(
        (static_cast<int>(Fault::Kind::kCrashDaemon) + seed) % Fault::kKinds);
    // Each simulated second takes a million heartbeats.
    Fault fault = MakeFault(scenario, kind, Fault::Length::kShort,
                            /*at_message=*/1, random);
    if (fault.freezes() || fault.cuts()) fault.lasts += kHeartbeatTimeout;
    fault.delay = absl::Milliseconds(50) + random.UpTo(scenario.pause);
    scenario.faults = {fault};
    return scenario;
  });
  campaign.Run(0, Scaled(1));
  campaign.ExpectSome({&Tally::results, &Tally::failures});
}

TEST(Sim, ASeedDecidesTheTrace) {
  const auto trace_of = [](uint64_t seed) {
    std::ostringstream trace;
    Simulate(WithFaults(Small(seed), 2), &trace);
    return trace.str();
  };
  for (uint64_t seed = 0; seed < 12; ++seed) {
    const std::string trace = trace_of(seed);
    EXPECT_TRUE(trace == trace_of(seed)) << seed;
    EXPECT_FALSE(trace == trace_of(seed + 6)) << seed;
  }
}

}  // namespace
}  // namespace muster::sim
