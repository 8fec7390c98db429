// Strategies: their arrangements, Run and MergeCall, and what a failure does.

#include "muster/strategy.h"

#include <atomic>
#include <functional>
#include <future>
#include <map>
#include <numeric>
#include <set>
#include <stdexcept>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

using Strings = std::vector<std::string>;

std::string Cpu(int task, int slot) {
  return absl::StrCat("/job:worker/replica:0/task:", task,
                      "/device:CPU:", slot);
}

// Expects a Run and a Reduce to work.
void ExpectUsable(Strategy& strategy) {
  const auto ranks = strategy.Run(
      [](ReplicaContext& replica) -> absl::StatusOr<std::vector<int>> {
        if (absl::Status status = Sum(replica.group(), kMedium).Wait();
            !status.ok()) {
          return status;
        }
        return std::vector{replica.rank() + 1};
      });
  ASSERT_OK(ranks.status());
  EXPECT_EQ(strategy.Reduce(*ranks).value().values<int>().at(0),
            strategy.size() * (strategy.size() + 1) / 2);
}

TEST(Arrangements, EachHasItsDevices) {
  const Testbed remote({.devices = {3}});
  const std::string address = remote.OptionsFor(0).address;
  const std::vector<std::pair<StrategyOptions, std::vector<int>>> rows = {
      {{}, {0}},
      {{Arrangement::kOneDevice, {"/cpu:2"}}, {2}},
      {{Arrangement::kMirrored}, {0}},
      {{Arrangement::kMirrored, {"CPU:3", "/job:worker/device:cpu:1"}}, {1, 3}},
      {{Arrangement::kCentralStorage, {"0", "1"}}, {0, 1}},
      {{Arrangement::kMultiWorkerMirrored, {"cpu:1", "cpu:2"}}, {1, 2}},
      {{Arrangement::kRemoteWorker, {}, address}, {0, 1, 2}},
      {{Arrangement::kRemoteWorker, {"cpu:2", "cpu:0"}, address}, {0, 2}}};
  for (const auto& [options, slots] : rows) {
    SCOPED_TRACE(NameOf(options.arrangement));
    Strategy strategy = Strategy::Create(options).value();
    EXPECT_EQ(ParseArrangement(NameOf(strategy.arrangement())).value(),
              options.arrangement);
    ASSERT_EQ(strategy.size(), slots.size());
    const auto places = strategy.Run([](ReplicaContext& replica) {
      EXPECT_EQ(ReplicaContext::Current(), &replica);
      EXPECT_EQ(replica.rank(), replica.local_rank());
      return std::pair(replica.device(), std::this_thread::get_id());
    });
    std::set threads = {std::this_thread::get_id()};
    for (size_t i = 0; i < slots.size(); ++i) {
      EXPECT_EQ(strategy.local_devices().at(i), Cpu(0, slots[i]));
      EXPECT_EQ(places.value().local()[i].first, Cpu(0, slots[i]));
      EXPECT_TRUE(threads.insert(places->local()[i].second).second);
    }
    EXPECT_EQ(ReplicaContext::Current(), nullptr);
    EXPECT_TRUE(strategy.cluster_resolver().is_chief);
    ExpectUsable(strategy);
  }
}

TEST(Arrangements, OptionsThatDoNotFitAreRefused) {
  const Testbed two({.devices = {1, 1}});
  const Testbed one({.devices = {2}});
  const std::string address = one.OptionsFor(0).address;
  const Strategy holder =
      Strategy::Create({Arrangement::kRemoteWorker, {}, address}).value();
  constexpr Code kInvalid = Code::kInvalidArgument;
  const struct {
    StrategyOptions options;
    Code code;
    std::string text;
  } rows[] = {
      {{Arrangement::kTpu}, Code::kUnimplemented, "TPUs are not supported"},
      {{Arrangement::kMirrored, {"/TPU:0"}}, Code::kUnimplemented, "is a TPU"},
      {{Arrangement::kRemoteWorker, {"gpu:0"}, address},
       kInvalid,
       "has no device"},
      {{Arrangement::kMirrored, {"cpu:1", "1"}}, kInvalid, "cpu:1 twice"},
      {{Arrangement::kMirrored, {"/task:1/cpu:0"}}, kInvalid, "has no device"},
      {{Arrangement::kMirrored, {}, address}, kInvalid, "takes no address"},
      {{Arrangement::kDefault, {"cpu:0"}}, kInvalid, "takes no devices"},
      {{Arrangement::kOneDevice}, kInvalid, "exactly one"},
      {{Arrangement::kRemoteWorker}, kInvalid, "needs an address"},
      {{Arrangement::kRemoteWorker, {"cpu:2"}, address}, kInvalid, "to cpu:1"},
      {{Arrangement::kRemoteWorker, {}, two.OptionsFor(0).address},
       kInvalid,
       "one of 2 workers"},
      {{Arrangement::kRemoteWorker, {}, address},
       Code::kAlreadyExists,
       "taken"}};
  for (const auto& [options, code, text] : rows) {
    EXPECT_TRUE(Failed(Strategy::Create(options).status(), code, {}, {text}));
  }
  EXPECT_TRUE(Failed(ParseArrangement("mirorred").status(), kInvalid, {},
                     {"did you mean \"mirrored\""}));
}

TEST(Strategies, EachProcessKnowsItsPlaceInTheCluster) {
  const Testbed testbed({.devices = {1, 2}});
  const Strings addresses = {testbed.OptionsFor(0).address,
                             testbed.OptionsFor(1).address};
  testbed.OnEachWorker([&](Strategy& strategy) {
    const ClusterResolver& resolver = strategy.cluster_resolver();
    const int task = strategy.local_ranks().front();
    EXPECT_EQ(strategy.local_ranks(),
              (task == 0 ? std::vector{0} : std::vector{1, 2}));
    EXPECT_EQ(resolver.spec,
              (std::map<std::string, Strings>{{"worker", addresses}}));
    EXPECT_EQ(resolver.task_type, "worker");
    EXPECT_EQ(resolver.task_index, task);
    EXPECT_EQ(resolver.master, addresses.at(task));
    EXPECT_EQ(resolver.num_accelerators, 0);
    EXPECT_EQ(resolver.is_chief, task == 0);

    const InputContext& input = strategy.input_context();
    EXPECT_EQ(input.pipeline_id, task);
    EXPECT_EQ(input.num_pipelines, 2);
    EXPECT_EQ(input.PerReplicaBatchSize(12).value(), 4);
    EXPECT_FALSE(input.PerReplicaBatchSize(10).ok());
    ExpectUsable(strategy);
  });
}

TEST(Strategies, DeviceNamesAreCanonicalAndScopesNest) {
  const Testbed testbed({.devices = {1, 2}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const int task = strategy.cluster_resolver().task_index;
    const auto name = [&](absl::string_view device) {
      return strategy.CanonicalDevice(device).value_or("an error");
    };
    EXPECT_EQ(name(""), Cpu(task, 0));
    EXPECT_EQ(name("cpu:1"), Cpu(task, 1));
    EXPECT_EQ(name("/job:chief/task:0/GPU:3"),
              "/job:chief/replica:0/task:0/device:GPU:3");
    for (const char* bad : {"cpu:x", "/task:-1", "/cpu:0/cpu:1", "/jbo:a"}) {
      EXPECT_EQ(name(bad), "an error") << bad;
    }
    {
      const DeviceScope outer("/task:7/cpu:2");
      {
        const DeviceScope inner("/device:CPU:5");
        EXPECT_EQ(name(""), Cpu(7, 5));
        EXPECT_EQ(name("/task:3"), Cpu(3, 5));
      }
      EXPECT_EQ(name(""), Cpu(7, 2));
      EXPECT_OK(strategy.Run([&](ReplicaContext& replica) {
        EXPECT_EQ(name(""), replica.device());
        const DeviceScope inner("cpu:4");
        EXPECT_EQ(name(""), Cpu(task, 4));
      }));
    }
    EXPECT_EQ(name(""), Cpu(task, 0));
  });
}

TEST(Strategies, GatherFillsOneOutputAndOneListOfSizes) {
  const Testbed testbed({.devices = {2, 1}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const auto shards =
        strategy.Distribute([](int rank) { return std::vector(rank, rank); });
    std::vector<int> all(3);
    std::vector<int64_t> sizes;
    EXPECT_OK(strategy.Gather(shards, {.out = Tensor(all), .sizes = &sizes})
                  .status());
    EXPECT_EQ(all, (std::vector{1, 2, 2}));
    EXPECT_EQ(sizes, (std::vector<int64_t>{0, 1, 2}));

    const PerReplica<TensorView> two(2, [](int) { return TensorView(); });
    EXPECT_TRUE(Failed(strategy.Reduce(two, {.key = 4}).status(),
                       Code::kInvalidArgument, {2},
                       {"2 values for 1 local replicas"}));
    ExpectUsable(strategy);
  });
}

TEST(Strategies, AnOutputMayHoldAnyReplicasInput) {
  constexpr int64_t kHalf = 1 << 21;
  Strategy strategy =
      Strategy::Create({Arrangement::kMirrored, {"cpu:0", "cpu:1"}}).value();
  std::vector<int> buffer(2 * kHalf);
  std::iota(buffer.begin(), buffer.end(), 0);
  std::vector<int> expected = {-1};
  expected.insert(expected.end(), buffer.begin(), buffer.end() - 1);
  const std::vector<int> first = {-1};
  const auto values = strategy.Distribute([&](int rank) {
    return rank == 0 ? TensorView(first)
                     : TensorView(buffer).Slice(0, 0, 2 * kHalf - 1);
  });
  EXPECT_OK(strategy.Gather(values, {.out = Tensor(buffer)}).status());
  EXPECT_TRUE(buffer == expected);
}

TEST(MergeCall, RunsOnceInEachProcessAndMayUseTheStrategy) {
  const Testbed testbed({.devices = {2, 3}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const std::thread::id caller = std::this_thread::get_id();
    int merges = 0;
    const auto add_up = [&](const PerReplica<std::vector<int>>& values) {
      ++merges;
      EXPECT_EQ(ReplicaContext::Current(), nullptr);
      EXPECT_EQ(std::this_thread::get_id(), caller);
      return strategy.Reduce(values).value().values<int>()[0];
    };
    EXPECT_OK(strategy.Run([&](ReplicaContext& outer) {
      EXPECT_EQ(outer.MergeCall(add_up, std::vector{outer.rank()}).value(), 10);
      const auto nested = outer.MergeCall([&] {
        return strategy.Run([&](ReplicaContext& inner) {
          return inner.MergeCall(add_up, std::vector{1}).value() + inner.rank();
        });
      });
      EXPECT_EQ(nested.value()[outer], 5 + outer.rank());
      EXPECT_EQ(strategy.Run([](ReplicaContext&) {}).code(),
                Code::kFailedPrecondition);
    }));
    EXPECT_EQ(merges, 2);
  });
}

// What the replicas that do not fail are waiting in.
using Wait = std::function<absl::Status(ReplicaContext&, int culprit)>;

std::vector<Wait> Waits() {
  return {
      [](ReplicaContext&, int) { return absl::OkStatus(); },
      [](ReplicaContext& replica, int) {
        return Sum(replica.group(), kMedium).Wait();
      },
      [](ReplicaContext& replica, int) {
        return replica.group().Barrier({.key = 3});
      },
      [](ReplicaContext& replica, int culprit) {
        return replica.group().Recv(culprit).status();
      },
      [](ReplicaContext& replica, int) {
        return replica.group().Recv(kAnyRank).status();
      },
      // These two hide what kind of error they had.
      [](ReplicaContext& replica, int) {
        return replica.group().Barrier().ok() ? absl::OkStatus()
                                              : absl::InternalError("no step");
      },
      [](ReplicaContext& replica, int) {
        return replica.group().AllReduce(TensorView()).value().status();
      },
      [](ReplicaContext& replica, int culprit) {
        return replica.group().Subgroup({replica.rank(), culprit}).status();
      },
      [](ReplicaContext& replica, int) { return replica.MergeCall([] {}); }};
}

TEST(Run, AFailureReachesEveryCallerAndUnblocksTheRest) {
  for (const std::vector<int>& devices : {std::vector{3}, {2, 1}}) {
    const Testbed testbed({.devices = devices});
    testbed.OnEachWorker([](Strategy& strategy) {
      for (const Wait& wait : Waits()) {
        for (int culprit = 0; culprit < 3; ++culprit) {
          const Code code = culprit == 1 ? Code::kUnavailable : Code::kNotFound;
          const absl::Status status =
              strategy.Run([&](ReplicaContext& replica) {
                if (replica.rank() != culprit) return wait(replica, culprit);
                return absl::Status(code, "no such shard");
              });
          EXPECT_TRUE(
              Failed(status, code, {culprit},
                     {absl::StrCat("Rank ", culprit, " failed: no such")}));
        }
        ExpectUsable(strategy);
      }
    });
  }
}

TEST(Run, SoDoesAnExceptionOrAFailureInAMergeCallHoweverDeep) {
  const Testbed testbed({.devices = {2, 2}});
  testbed.OnEachWorker([](Strategy& strategy) {
    EXPECT_TRUE(Failed(strategy.Run([](ReplicaContext& replica) {
      if (replica.rank() == 3) throw std::runtime_error("out of cheese");
      return replica.group().Barrier();
    }),
                       Code::kUnknown, {3}, {"threw: out of cheese"}));

    const auto merge = [&] {
      return strategy.cluster_resolver().is_chief
                 ? strategy.Run([](ReplicaContext&) {})
                 : absl::DataLossError("a bad merge");
    };
    const auto shallow = [&](ReplicaContext& replica) {
      return replica.MergeCall(merge);
    };
    const auto deep = [&](ReplicaContext& replica) {
      return replica.MergeCall([&] { return strategy.Run(shallow); });
    };
    EXPECT_TRUE(
        Failed(strategy.Run(shallow), Code::kDataLoss, {2}, {"bad merge"}));
    EXPECT_TRUE(
        Failed(strategy.Run(deep), Code::kDataLoss, {2}, {"bad merge"}));
    ExpectUsable(strategy);
  });
}

TEST(Run, AnExceptionDoesNotWaitForAPendingCall) {
  const Testbed testbed({.devices = {1, 1}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const absl::Status status = strategy.Run([](ReplicaContext& replica) {
      const Future<Tensor> letter =
          replica.group().RecvAsync(1 - replica.rank());
      if (replica.rank() == 1) throw std::runtime_error("before its Send");
      return letter.Wait();
    });
    EXPECT_EQ(RanksAtFault(status), std::vector{1}) << status;
    EXPECT_NE(status.code(), Code::kDeadlineExceeded);
  });
}

TEST(Run, ReplicasThatPartWaysAreNamed) {
  const Testbed testbed({.devices = {2, 1}});
  testbed.OnEachWorker([](Strategy& strategy) {
    const auto expect = [&](const std::string& text, auto usual, auto odd) {
      const absl::Status status = strategy.Run([&](ReplicaContext& replica) {
        return replica.rank() == 1 ? odd(replica) : usual(replica);
      });
      EXPECT_TRUE(Failed(status, Code::kInvalidArgument, {1}, {text}));
    };
    const auto ends = [](ReplicaContext&) { return absl::OkStatus(); };
    const auto sums = [](ReplicaContext& r) {
      return Sum(r.group(), 1).Wait();
    };
    const auto merges = [](ReplicaContext& r) { return r.MergeCall([] {}); };
    expect("the end of Run", sums, ends);
    expect("MergeCall", ends, merges);
    expect("MergeCall", merges, sums);
    expect("another type", merges, [](ReplicaContext& replica) {
      return replica.MergeCall([](const PerReplica<int>&) {}, 1);
    });
    ExpectUsable(strategy);
  });
}

TEST(Run, ATimeoutBreaksTheStrategyWithoutASecondWait) {
  const Testbed testbed({.devices = {1, 1}});
  std::promise<void> timed_out;
  testbed.OnEachWorker([&](Strategy& strategy) {
    const bool chief = strategy.cluster_resolver().is_chief;
    if (!chief) timed_out.get_future().wait();
    for (int tries = 0; tries < 2; ++tries) {
      EXPECT_TRUE(Failed(strategy.Run([](ReplicaContext& replica) {
        return replica.group().Barrier({.timeout = absl::Milliseconds(100)});
      }),
                         Code::kDeadlineExceeded, {1}));
    }
    if (chief) timed_out.set_value();
  });
}

TEST(Run, ALostWorkerIsNamed) {
  Testbed testbed({.devices = {2, 1}});
  std::promise<void> created;
  auto job = std::async(std::launch::async, [&] {
    testbed.OnEachWorker([&](Strategy& strategy) {
      const auto wait = [&](ReplicaContext& replica) {
        EXPECT_OK(replica.group().Barrier());
        if (replica.rank() == 2) created.set_value();
        return replica.group().Recv((replica.rank() + 1) % 3).status();
      };
      EXPECT_TRUE(Failed(strategy.Run(wait), Code::kUnavailable, {2}));
      EXPECT_TRUE(Failed(strategy.Run(wait), Code::kUnavailable, {2}));
    });
  });
  created.get_future().wait();
  testbed.AwaitCall(0);
  testbed.Kill(1);
  job.get();
}

TEST(Run, ASecondThreadIsRefused) {
  Strategy strategy = Strategy::Create().value();
  EXPECT_OK(strategy.Run([&](ReplicaContext&) {
    std::thread([&] {
      EXPECT_TRUE(Failed(strategy.Run([](ReplicaContext&) {}),
                         Code::kFailedPrecondition, {}, {"Another thread"}));
    }).join();
  }));
}

}  // namespace
}  // namespace muster::test
