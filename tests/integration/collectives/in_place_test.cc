// Groups on one worker whose tensors all lie in shared memory, which take a
// path of their own.

#include <optional>
#include <random>
#include <utility>
#include <vector>

#include "tests/support/canvas.h"
#include "tests/support/exchange.h"
#include "tests/support/reference.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

constexpr int kSharers = 3;

// With many small pieces, and with enough large ones for several threads.
void OnSharers(absl::FunctionRef<void(Groups&, int64_t bytes)> test) {
  for (const auto& [tuning, bytes] :
       {std::pair(kTinySegments, 40'000), {{}, 6'000'000}}) {
    const Testbed testbed({.devices = {kSharers},
                           .transport = Transport::kSharedMemory,
                           .tuning = tuning});
    Groups groups = testbed.Connect();
    test(groups, bytes);
  }
}

// Each rank's list, from each tensor's parts.
std::vector<Array> ListOf(const std::vector<std::vector<Array>>& parts,
                          int rank) {
  std::vector<Array> list;
  list.reserve(parts.size());
  for (const std::vector<Array>& tensor : parts) list.push_back(tensor[rank]);
  return list;
}

TEST(InPlace, AListOfMixedTypesIsReducedOntoItself) {
  OnSharers([](Groups& groups, int64_t bytes) {
    std::mt19937_64 random(bytes);
    std::vector<std::vector<Array>> parts;
    std::vector<Array> expected;
    // The float32 pass skips over the others, which also misalign it.
    for (const auto& [dtype, length] : {std::pair(DType::kFloat32, bytes / 8),
                                        {DType::kBFloat16, bytes / 16 + 1},
                                        {DType::kInt8, 7},
                                        {DType::kFloat32, bytes / 8 + 3}}) {
      parts.push_back(RandomParts(kSharers, dtype, {length}, random));
      expected.push_back(Reduce(parts.back(), ReduceOp::kSum, {kSharers}));
    }
    OnEach(groups, [&](Group& group) {
      const std::vector<Tensor> list =
          Share(group, ListOf(parts, group.rank()));
      ASSERT_OK(group.AllReduce(list, {.out = list}).status());
      for (size_t i = 0; i < list.size(); ++i)
        EXPECT_TRUE(Equals(list[i], expected[i]));
    });
  });
}

TEST(InPlace, AMeanOfIntegersLeavesItsInputAlone) {
  OnSharers([](Groups& groups, int64_t bytes) {
    std::mt19937_64 random(bytes);
    const std::vector<Array> parts =
        RandomParts(kSharers, DType::kInt16, {bytes / 8 + 1}, random);
    const Array mean = Reduce(parts, ReduceOp::kMean, {kSharers});
    OnEach(groups, [&](Group& group) {
      const Tensor input = Share(group, {parts[group.rank()]}).front();
      const Tensor output = ShareBlank(group, {mean}).front();
      ASSERT_OK(group.AllReduce(input, {.op = ReduceOp::kMean, .out = output})
                    .status());
      EXPECT_TRUE(Equals(output, mean));
      EXPECT_TRUE(Equals(input, parts[group.rank()]));
    });
  });
}

TEST(InPlace, RaggedColumnsAreGatheredWithAndWithoutPadding) {
  OnSharers([](Groups& groups, int64_t bytes) {
    std::mt19937_64 random(bytes);
    std::vector<Array> parts;
    for (const int64_t columns : {bytes / 20, int64_t{0}, int64_t{11}})
      parts.push_back(RandomArray(DType::kInt32, {5, columns}, false, random));
    const Array whole = Gather(parts, 1);
    OnEach(groups, [&](Group& group) {
      const Tensor input = Share(group, {parts[group.rank()]}).front();
      for (const bool padded : {false, true}) {
        const Tensor output = ShareBlank(group, {whole}).front();
        ASSERT_OK(
            group.AllGather(input, {.axis = 1, .out = output, .padded = padded})
                .status());
        EXPECT_TRUE(Equals(output, whole));
      }
    });
  });
}

TEST(InPlace, ABroadcastOntoItselfLeavesTheRootsTensorWhole) {
  OnSharers([](Groups& groups, int64_t bytes) {
    std::mt19937_64 random(bytes);
    const std::vector<Array> parts =
        RandomParts(kSharers, DType::kInt64, {bytes / 8}, random);
    OnEach(groups, [&](Group& group) {
      const Tensor tensor = Share(group, {parts[group.rank()]}).front();
      ASSERT_OK(group.Broadcast(tensor, 1, {.out = tensor}).status());
      EXPECT_TRUE(Equals(tensor, parts[1]));
    });
  });
}

TEST(InPlace, RandomCallsWithARootOrWithCuts) {
  OnSharers([](Groups& groups, int64_t bytes) {
    for (int seed = 0; seed < (bytes < 100'000 ? 20 : 1) * kKinds; ++seed) {
      const Exchange exchange({kSharers}, static_cast<Kind>(seed % kKinds),
                              bytes / 4, seed, /*exact=*/false);
      OnEach(groups, [&](Group& group) { exchange.RunShared(group); });
    }
  });
}

}  // namespace
}  // namespace muster::test
