// What errors say beyond the rank: sites, deadlocks, recent calls, and the
// checks that a program asks for.

#include <gmock/gmock.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/process.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

using ::testing::HasSubstr;
using ::testing::Not;

// It is longer than threads take to start.
constexpr absl::Duration kSoon = absl::Milliseconds(kSanitized ? 1500 : 400);

std::string Line(int line) { return absl::StrCat("at ", __FILE__, ":", line); }

// Three ranks, with this many on each worker.
class Debugging : public testing::TestWithParam<std::vector<int>> {
 protected:
  Groups ConnectWith(const char* checks) const {
    setenv("MUSTER_CHECK", checks, /*replace=*/1);
    Groups groups = testbed_.Connect();
    unsetenv("MUSTER_CHECK");
    return groups;
  }

  const Testbed testbed_{{.devices = GetParam()}};
};

INSTANTIATE_TEST_SUITE_P(Layouts, Debugging,
                         testing::Values(std::vector{3}, std::vector{2, 1}));

TEST_P(Debugging, AMismatchShowsEachSidesSiteAndTheBranchesTaken) {
  Groups groups = testbed_.Connect();
  OnEach(groups, [](Group& group) {
    const std::vector<float> x = {1};
    EXPECT_OK(group.Barrier({}, {"loop.cc", 5}));
    const int line = __LINE__;
    const auto odd = [&] { return group.Barrier(); };
    const auto even = [&] { return group.AllReduce(x).status(); };
    const absl::Status error = group.rank() == 1 ? odd() : even();
    EXPECT_TRUE(Failed(
        error, Code::kInvalidArgument, {1},
        {"barrier, " + Line(line + 1), "all_reduce, " + Line(line + 2)}));
    EXPECT_THAT(std::string(error.message()),
                testing::ContainsRegex(
                    "last calls:\n +ranks 0, 2 +rank 1\n"
                    " +barrier #1 at loop.cc:5 +barrier #1 at loop.cc:5\n"
                    " +all_reduce #2 at [^ ]+ +barrier #2 at [^ ]+$"));
  });
}

TEST_P(Debugging, SitesStayRightWhenASessionRunsOutOfNumbersForThem) {
  Groups groups = testbed_.Connect();
  OnEach(groups, [](Group& group) {
    for (int line = 1; line < 4200; ++line)
      ASSERT_OK(group.Barrier({}, {"many.cc", line}));
    for (const int line : {7, 4199}) {
      EXPECT_TRUE(Failed(group.Barrier({.name = group.rank() == 2 ? "odd" : ""},
                                       {"many.cc", line}),
                         Code::kInvalidArgument, {2},
                         {absl::StrCat("All are at many.cc:", line)}));
    }
  });
}

TEST_P(Debugging, ATimeoutGivesTheLastCallOfTheAbsentInAnyGroup) {
  Groups groups = testbed_.Connect();
  Group alone = groups[1].Subgroup({1}, {.name = "x", .label = "solo"}).value();
  EXPECT_OK(alone.Barrier({}, {"solo.cc", 9}));
  const AnyFuture waiting = groups[2].BarrierAsync({}, {"b.cc", 2});
  testbed_.AwaitCall(2);
  const absl::Status error = groups[0].Barrier({.timeout = kSoon}, {"a.cc", 1});
  EXPECT_TRUE(Failed(
      error, Code::kDeadlineExceeded, {1},
      {"its last was barrier #1 of group \"solo\" at solo.cc:9",
       "rank 0: in barrier #1 at a.cc:1", "rank 2: in barrier #1 at b.cc:2"}));
}

TEST_P(Debugging, ACycleOfReceivesIsADeadlock) {
  Groups groups = testbed_.Connect();
  OnEach(groups, [](Group& group) {
    EXPECT_TRUE(
        Failed(group.Recv((group.rank() + 1) % 3, {.timeout = kSoon}).status(),
               Code::kDeadlineExceeded, {0, 1, 2},
               {"deadlock: rank 0 waits for rank 1, which waits for rank 2, "
                "which waits for rank 0."}));
  });
}

TEST_P(Debugging, ASubgroupsTimeoutNamesTheCauseOutsideIt) {
  Groups groups = testbed_.Connect();
  OnEach(groups, [](Group& group) {
    if (group.rank() == 2) return;
    Group pair = group.Subgroup({0, 1}).value();
    if (group.rank() == 1) {
      EXPECT_FALSE(group.Recv(2).ok());
      return;
    }
    const absl::Status error = pair.Barrier({.timeout = kSoon});
    EXPECT_TRUE(
        Failed(error, Code::kDeadlineExceeded, {},
               {"it waits in recv from rank 2 (tag 0) of group \"world\"",
                "\n  world rank 2 (worker:"}));
    EXPECT_THAT(error.message(), Not(HasSubstr("or any other")));
    group.Abort("it has had enough");
    EXPECT_TRUE(Failed(group.Barrier(), Code::kCancelled, {2}));
  });
}

TEST_P(Debugging, SplitsThatDisagreeNameThePairAndBreakNothing) {
  Groups groups = testbed_.Connect();
  OnEach(groups, [](Group& group) {
    const std::vector<int> x = {1, 2, 3};
    ScatterOptions options = {.receive_splits = {1, 1, 1}};
    if (group.rank() == 2) options.receive_splits = {2, 0, 1};
    EXPECT_TRUE(Failed(group.AllToAll(x, options).status(),
                       Code::kInvalidArgument, {0, 2},
                       {"expects a length of 2 from rank 0, which sends 1"}));
    EXPECT_OK(group.AllToAll(x, {.receive_splits = {1, 1, 1}}).status());
  });
}

TEST_P(Debugging, CheckEqualComparesBitsWhateverTheStrides) {
  Groups groups = testbed_.Connect();
  const std::vector<int64_t> sent = testbed_.TensorBytesSentBy([&] {
    OnEach(groups, [](Group& group) {
      constexpr int64_t kSide = 300;
      const bool turns = group.rank() == 0;
      std::vector<float> weights(kSide * kSide);
      for (int64_t i = 0; i < kSide * kSide; ++i)
        weights[turns ? i % kSide * kSide + i / kSide : i] =
            static_cast<float>(i);
      const TensorView square(weights.data(), {kSide, kSide});
      std::vector<double> bias = {NAN, 0.0};
      const std::map<std::string, TensorList> nest = {
          {"layer", {turns ? square.Transpose() : square, bias}}};
      EXPECT_OK(group.CheckEqual(nest));
      if (group.rank() == 1) bias[1] = -0.0;
      EXPECT_TRUE(Failed(group.CheckEqual(nest), Code::kInvalidArgument, {1},
                         {"Value mismatch", "x[\"layer\"][1] must be equal"}));
      EXPECT_TRUE(Failed(group.CheckEqual(square.Slice(0, 0, turns ? 1 : 2)),
                         Code::kInvalidArgument, {0}, {"Shape mismatch"}));
    });
  });
  EXPECT_THAT(sent, testing::Each(0));
}

TEST_P(Debugging, TheFiniteCheckFindsEveryKindOfFloatAtEveryPlace) {
  struct Case {
    DType dtype;
    uint64_t greatest;  // Its bits. The next are infinity's, and then a NaN's.
    int bytes;
  };
  Groups groups = ConnectWith("finite");
  OnEach(groups, [](Group& group) {
    for (const auto& [dtype, greatest, bytes] :
         {Case{DType::kFloat16, 0x7bff, 2},
          {DType::kBFloat16, 0xff7f, 2},
          {DType::kFloat32, 0x7f7fffff, 4},
          {DType::kComplex64, 0x7f7fffff, 4},
          {DType::kFloat64, 0xffefffffffffffff, 8}}) {
      const Tensor x = Tensor::Empty({20, 35}, dtype).value();
      const auto set = [&x, width = bytes](int64_t at, uint64_t bits) {
        std::memcpy(x.mutable_data() + at, &bits, width);
      };
      for (int64_t at = 0; at < x.num_bytes(); at += bytes) set(at, greatest);
      EXPECT_OK(group.AllReduce(x).status());
      for (const int64_t index : {0, 257, 699}) {
        const int64_t at = (index + 1) * SizeOf(dtype) - bytes;
        if (group.rank() == 2) set(at, greatest + 1 + index % 2);
        EXPECT_TRUE(
            Failed(group.ReduceScatter(x).status(), Code::kInvalidArgument, {2},
                   {absl::StrCat(index % 2 == 0 ? "an infinity" : "a NaN",
                                 " at [", index / 35, ",", index % 35, "]")}));
        EXPECT_OK(group.AllGather(x).status());
        set(at, greatest);
      }
    }
  });
}

TEST_P(Debugging, TheSitesCheckComparesNoFoldersAndNoSends) {
  Groups groups = ConnectWith("Finite, sites");
  OnEach(groups, [](Group& group) {
    const bool is_odd = group.rank() == 1;
    EXPECT_OK(group.Barrier({}, {is_odd ? "/a/job.cc" : "b/job.cc", 3}));
    EXPECT_OK(group.Barrier({}, is_odd ? CallSite() : CallSite("job.cc", 3)));
    EXPECT_TRUE(Failed(group.Barrier({}, {"job.cc", is_odd ? 4 : 3}),
                       Code::kInvalidArgument, {1},
                       {"Site mismatch", "ranks 0, 2: job.cc:3", "job.cc:4"}));
    if (group.rank() == 2) return;
    EXPECT_OK(is_odd ? group.Send(TensorView(), 0) : group.Recv(1).status());
  });
}

TEST(ExtraChecks, AnUnknownOneIsRefusedBeforeAnythingStarts) {
  setenv("MUSTER_CHECK", "finite,site", /*replace=*/1);
  EXPECT_TRUE(Failed(Group::Connect().status(), Code::kInvalidArgument, {},
                     {"MUSTER_CHECK", "did you mean \"sites\""}));
  unsetenv("MUSTER_CHECK");
}

TEST(StoppedReplica, ItIsReportedAsSuch) {
  Job job({.devices = {1, 1}}, 1);
  Freeze(job.replica->pid());
  EXPECT_TRUE(Failed(job.groups[0].Barrier({.timeout = absl::Milliseconds(50)}),
                     Code::kDeadlineExceeded, {1}, {"is stopped or frozen"}));
  Thaw(job.replica->pid());
}

}  // namespace
}  // namespace muster::test
