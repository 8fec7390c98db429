// Tensors that share memory, within a call and between calls in flight.

#include <sys/mman.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

// Each element is its index times `factor`.
Tensor Multiples(Group& group, Memory memory, int64_t count, int64_t factor) {
  Tensor tensor = Allocate(group, memory, {count}, DType::kInt64);
  for (int64_t i = 0; i < count; ++i)
    tensor.mutable_values<int64_t>()[i] = i * factor;
  return tensor;
}

bool AreMultiples(const TensorView& tensor, int64_t factor) {
  int64_t index = 0;
  const absl::Span<const int64_t> values = tensor.values<int64_t>();
  return !values.empty() &&
         std::all_of(values.begin(), values.end(),
                     [&](int64_t value) { return value == index++ * factor; });
}

// On one worker and on two, with either kind of memory and at two sizes.
void InEachSetting(absl::FunctionRef<void(Groups&, Memory, int64_t)> test) {
  for (const TestbedOptions& options :
       {TestbedOptions{.devices = {3}, .transport = Transport::kSharedMemory},
        TestbedOptions{.devices = {1, 2}}}) {
    const Testbed testbed(options);
    Groups groups = testbed.Connect();
    for (const Memory memory : {Memory::kPlain, Memory::kShared}) {
      for (const int64_t count : {kSmall, kMedium}) test(groups, memory, count);
    }
  }
}

TEST(Buffers, OrderedCallsTakeTurns) {
  InEachSetting([](Groups& groups, Memory memory, int64_t count) {
    std::vector<Future<Tensor>> sums;
    for (Group& group : groups) {
      const Tensor x = Multiples(group, memory, count, group.rank() + 1);
      for (int turn = 0; turn < 3; ++turn)
        sums.push_back(group.AllReduceAsync(x, {.out = x}));
    }
    for (const Future<Tensor>& sum : sums) ASSERT_OK(sum.Wait());
    for (const Future<Tensor>& sum : sums)
      EXPECT_TRUE(AreMultiples(sum.Get().value(), 6 * 3 * 3));
  });
}

TEST(Buffers, KeyedCallsThatWriteOneBufferAreRefused) {
  InEachSetting([](Groups& groups, Memory memory, int64_t count) {
    std::vector<Future<Tensor>> sums;
    std::vector<Future<Tensor>> refused;
    for (Group& group : groups) {
      const Tensor x = Multiples(group, memory, count, group.rank() + 1);
      const Tensor y = group.rank() == 0 ? x : Tensor::CopyOf(x).value();
      sums.push_back(group.AllReduceAsync(x, {.out = x, .key = 1}));
      refused.push_back(group.AllReduceAsync(y, {.out = y, .key = 2}));
    }
    for (const Future<Tensor>& sum : refused) {
      EXPECT_TRUE(Failed(sum.Wait(), Code::kInvalidArgument, {0},
                         {"the output of an unfinished all_reduce"}));
    }
    for (const Future<Tensor>& sum : sums)
      EXPECT_TRUE(AreMultiples(sum.Get().value(), 6));
  });
}

TEST(Buffers, AViewThatComesTwiceIsTakenOnce) {
  InEachSetting([](Groups& groups, Memory memory, int64_t count) {
    OnEach(groups, [&](Group& group) {
      const Tensor x = Multiples(group, memory, count, group.rank() + 1);
      const std::vector<Tensor> list = {
          x, group.rank() == 1 ? Tensor::CopyOf(x).value() : x};
      const std::vector<Tensor> sums =
          group.AllReduce(list, {.out = list}).value();
      for (int i = 0; i < 2; ++i) {
        EXPECT_EQ(sums[i].data(), list[i].data());
        EXPECT_TRUE(AreMultiples(list[i], 6));
      }
    });
  });
}

TEST(Buffers, TheRootOfABroadcastIsOnlyRead) {
  InEachSetting([](Groups& groups, Memory /*memory*/, int64_t count) {
    const size_t bytes = count * sizeof(int64_t);
    auto* const values = static_cast<int64_t*>(mmap(
        nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0));
    const absl::Cleanup unmap = [&] { munmap(values, bytes); };
    std::iota(values, values + count, 0);
    ASSERT_EQ(mprotect(values, bytes, PROT_READ), 0);
    OnEach(groups, [&](Group& group) {
      const Tensor x = group.rank() == 1
                           ? Tensor(values, {1, count})
                           : Tensor::Empty({1, count}, DType::kInt64).value();
      EXPECT_TRUE(AreMultiples(group.Broadcast(x, 1, {.out = x}).value(), 1));
      const Tensor rows =
          group.rank() == 1 ? Tensor(values, {2, count}, {0, 8})
                            : Tensor::Empty({2, count}, DType::kInt64).value();
      ASSERT_OK(group.Broadcast(rows, 1, {.out = rows}).status());
      EXPECT_TRUE(AreMultiples(rows.Slice(0, 1, 2), 1));
    });
  });
}

TEST(Buffers, CallsThatWaitTheirTurnEndWithTheDaemon) {
  Testbed testbed({.devices = {1, 1}});
  Groups groups = testbed.Connect();
  const Tensor x = Multiples(groups[0], Memory::kPlain, kSmall, 1);
  std::vector<Future<Tensor>> sums;
  sums.reserve(1000);
  for (int turn = 0; turn < 1000; ++turn)
    sums.push_back(groups[0].AllReduceAsync(x, {.out = x}));
  testbed.Kill(0);
  for (; !sums.empty(); sums.pop_back())
    EXPECT_TRUE(Failed(sums.back().Wait(), Code::kUnavailable, {0}));
}

}  // namespace
}  // namespace muster::test
