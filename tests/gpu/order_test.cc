// Calls that replicas make in different orders, which NCCL must see in one.

#include <algorithm>
#include <deque>
#include <numeric>
#include <random>
#include <vector>

#include "collectives/nccl/launch_queue.h"
#include "tests/gpu/hardware.h"
#include "tests/support/canvas.h"

namespace muster::test {
namespace {

using collectives::LaunchQueue;

// Each replica shuffles keyed calls of three overlapping groups and a ring of
// sends, and puts them among calls without a key.
TEST(GpuOrder, KeysTagsAndGroupsMayCross) {
  const Testbed testbed(WithGpus({1, 2, 1}));
  Groups groups = testbed.Connect();
  OnEach(groups, [&](Group& world) {
    const int rank = world.rank();
    std::deque<Group> subgroups;
    for (const std::vector<int>& ranks : {std::vector{0, 1, 3}, {0, 2, 3}}) {
      if (std::count(ranks.begin(), ranks.end(), rank) > 0)
        subgroups.push_back(world.Subgroup(ranks).value());
    }
    std::mt19937_64 random(rank);
    const Tensor message =
        Tensor::CopyOf(std::vector(40'000, rank), world.gpu()).value();
    for (int round = 0; round < 6; ++round) {
      std::deque<Sum> sums;
      std::vector<AnyFuture> sends;
      std::vector<Future<Tensor>> recvs;
      std::vector<std::function<void()>> calls;
      for (int key = 0; key < 3; ++key) {
        const auto keyed = [&sums, key](Group& group) {
          return [&sums, &group, key] {
            sums.emplace_back(group, 1000 * (1 + key % 2),
                              CallOptions{.key = key});
          };
        };
        calls.insert(calls.end(), 2, keyed(world));
        for (Group& subgroup : subgroups) calls.emplace_back(keyed(subgroup));
        calls.emplace_back([&] { sums.emplace_back(world, 1000); });
        calls.emplace_back([&, key] {
          sends.push_back(
              world.SendAsync(message, (rank + 1) % 4, {.tag = key}));
        });
        calls.emplace_back([&, key] {
          recvs.push_back(
              world.RecvLikeAsync(message, (rank + 3) % 4, {.tag = key}));
        });
      }
      std::shuffle(calls.begin(), calls.end(), random);
      for (const auto& call : calls) call();

      for (const Sum& sum : sums) EXPECT_OK(sum.Wait());
      for (const AnyFuture& send : sends) EXPECT_OK(send.Wait());
      for (const Future<Tensor>& recv : recvs) {
        EXPECT_TRUE(
            Equals(recv.Get().value(),
                   MakeArray(DType::kInt32, {40'000},
                             std::vector<double>(40'000, (rank + 3) % 4))));
      }
    }
    if (rank == 0) {
      EXPECT_TRUE(UsedNccl(testbed, 6 * 21));
    }
  });
}

// Workers propose and settle in random order, and launch whatever is next.
TEST(GpuOrder, QueuesAgreeUnderAnyTiming) {
  constexpr int kWorkers = 4;
  constexpr int kCalls = 12;
  for (int seed = 0; seed < 500; ++seed) {
    std::mt19937_64 random(seed);
    std::deque<LaunchQueue> queues;
    for (int worker = 0; worker < kWorkers; ++worker)
      queues.emplace_back(worker);
    struct Part {
      int call;
      int worker;
      std::unique_ptr<LaunchQueue::Turn> turn;
      bool settled = false;
    };
    std::vector<Part> parts;
    std::vector<int> unproposed(kCalls);
    std::vector<int64_t> highest(kCalls);
    for (int call = 0; call < kCalls; ++call) {
      for (int worker = 0; worker < kWorkers; ++worker) {
        if (Below(3, random) == 0) continue;
        parts.push_back({call, worker});
        ++unproposed[call];
      }
    }
    std::vector<int64_t> launched(kWorkers);
    for (int steps = 0; !parts.empty(); ++steps) {
      ASSERT_LT(steps, 100'000) << "a deadlock with seed " << seed;
      const auto part = parts.begin() + Below(std::ssize(parts), random);
      int64_t& stamp = highest[part->call];
      if (part->turn == nullptr) {
        part->turn = std::make_unique<LaunchQueue::Turn>(queues[part->worker],
                                                         std::vector{0});
        stamp = std::max(stamp, part->turn->stamp());
        --unproposed[part->call];
      } else if (!part->settled && unproposed[part->call] == 0) {
        part->turn->Settle(stamp);
        part->settled = true;
      } else if (part->settled && part->turn->IsNext()) {
        ASSERT_LT(std::exchange(launched[part->worker], stamp), stamp)
            << "with seed " << seed;
        parts.erase(part);
      }
    }
  }
}

}  // namespace
}  // namespace muster::test
