// What the roll call makes of a table: the outcome, or the error's text and the
// ranks that it blames.

#include "collectives/agreement/agreement.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "collectives/base/limits.h"
#include "muster/error.h"

namespace muster::collectives {
namespace {

using ::testing::ElementsAre;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

Descriptor GatherOf(Shape shape, int axis = 0) {
  return {.collective = Collective::kAllGather,
          .inputs = {{DType::kFloat32, std::move(shape)}},
          .axis = axis};
}

Descriptor SumOf(Shape shape) {
  return {.collective = Collective::kAllReduce,
          .inputs = {{DType::kFloat32, std::move(shape)}}};
}

// As the 41st call of a group with two devices on each worker.
absl::StatusOr<Outcome> AgreeOn(const std::vector<Descriptor>& descriptors) {
  GroupView view{.name = "world"};
  Table table;
  for (const Descriptor& descriptor : descriptors) {
    const int rank = view.size();
    const std::string task = absl::StrCat("worker:", rank / 2);
    view.Add(WorkerId{rank / 2}, task,
             {.label = absl::StrCat(task, " CPU:", rank % 2)});
    table.push_back(std::make_shared<const Descriptor>(descriptor));
  }
  const absl::StatusOr<Agreement> agreement =
      Agree(view, {.number = 41}, table, /*is_inline=*/false);
  if (!agreement.ok()) return agreement.status();
  return agreement->For(0);
}

std::string TextOf(const absl::StatusOr<Outcome>& outcome) {
  return std::string(outcome.status().message());
}

std::vector<int> BlameOf(const absl::StatusOr<Outcome>& outcome) {
  return RanksAtFault(outcome.status());
}

TEST(AgreementTest, AGatherJoinsRaggedLengthsHoweverItsAxisIsSpelled) {
  const auto outcome =
      AgreeOn({GatherOf({2, 3}, 1), GatherOf({2, 0}, -1), GatherOf({2, 5}, 1)});
  ASSERT_EQ(TextOf(outcome), "");
  EXPECT_EQ(ToString(outcome->outputs[0]), "float32[2,8]");
  EXPECT_THAT(outcome->lengths, ElementsAre(3, 0, 5));
}

Descriptor SumOfInteger(int64_t value) {
  return {.collective = Collective::kAllReduce,
          .inputs = {{DType::kInt64, {}}},
          .flexible = {{.least = value, .most = value}}};
}

TEST(AgreementTest, FlexibleIntegersTakeADTypeThatHoldsTheirSum) {
  const Descriptor large = SumOfInteger(INT64_MAX);
  const auto same = AgreeOn({large, SumOfInteger(-1)});
  EXPECT_EQ(ToString(same.value().outputs[0]), "int64[]");
  EXPECT_TRUE(same->inputs.empty());
  const auto wider = AgreeOn({large, large});
  EXPECT_EQ(ToString(wider.value().inputs.at(0)), "uint64[]");
  const auto none = AgreeOn({large, SumOfInteger(0), large, large});
  EXPECT_THAT(TextOf(none), HasSubstr("may not fit"));
  EXPECT_THAT(BlameOf(none), ElementsAre(0, 2, 3));
}

TEST(AgreementTest, FlexibleInputsThatMakeNoSenseAreRefused) {
  using Kind = FlexibleInput::Kind;
  for (const std::vector<FlexibleInput>& flexible :
       std::vector<std::vector<FlexibleInput>>{{{.input = -1}},
                                               {{.input = 1}},
                                               {{}, {}},
                                               {{.kind = Kind::kPlaceholder}},
                                               {{.kind = Kind{9}}}}) {
    Descriptor odd = SumOfInteger(1);
    odd.flexible = flexible;
    const auto outcome = AgreeOn({SumOfInteger(1), odd});
    EXPECT_THAT(TextOf(outcome), HasSubstr("flexible"));
    EXPECT_THAT(BlameOf(outcome), ElementsAre(1));
  }
}

TEST(AgreementTest, ACommitTakesEveryVote) {
  const Descriptor aye{.collective = Collective::kCommit, .vote = true};
  const Descriptor no{.collective = Collective::kCommit};
  EXPECT_TRUE(AgreeOn({aye, aye, aye}).value().verdict);
  EXPECT_FALSE(AgreeOn({aye, aye, no}).value().verdict);
}

TEST(AgreementTest, AShapeMismatchReadsAsDocumented) {
  const auto outcome =
      AgreeOn({GatherOf({4, 16}), GatherOf({4, 16}), GatherOf({3, 12})});
  EXPECT_TRUE(absl::IsInvalidArgument(outcome.status()));
  EXPECT_EQ(TextOf(outcome),
            "Shape mismatch in all_gather #41 (axis 0) of group \"world\": "
            "dimension 1 must be equal.\n"
            "  ranks 0-1: float32[4,16]\n"
            "  rank 2 (worker:1 CPU:0): float32[3,12]");
  EXPECT_THAT(BlameOf(outcome), ElementsAre(2));
}

TEST(AgreementTest, EachFieldIsNamedWithTheOddRanksValue) {
  using D = Descriptor&;
  const Descriptor sum = SumOf({4, 4});
  const Descriptor gather = GatherOf({4, 4});
  const struct {
    const Descriptor& usual;
    void (*change)(D);
    const char* title;
    const char* value;
  } cases[] = {
      {sum, [](D d) { d.collective = Collective::kAllGather; }, "Collective",
       "all_gather"},
      {sum, [](D d) { d.name = "loss\n"; }, "Name", R"(name "loss\x0a")"},
      {sum, [](D d) { d.inputs.emplace_back(); }, "List", "2 tensors"},
      {sum, [](D d) { d.op = ReduceOp::kMax; }, "Reduction", "op max"},
      {sum, [](D d) { d.hint = Hint::kRing; }, "Hint", "hint ring"},
      {sum, [](D d) { d.inputs[0].dtype = DType::kInt32; }, "Dtype",
       "int32[4,4]"},
      {sum, [](D d) { d.inputs[0].shape = {16}; }, "Shape", "float32[16]"},
      {sum,
       [](D d) {
         d.inputs[0].shape = {0, 4};
       },
       "Shape", "float32[0,4]"},
      {gather, [](D d) { d.axis = -1; }, "Axis", "axis -1"},
      {gather, [](D d) { d.padded = true; }, "Option", "padded and not strict"},
      {gather, [](D d) { d.strict = true; }, "Option", "not padded and strict"},
  };
  for (const auto& [usual, change, title, value] : cases) {
    Descriptor odd = usual;
    change(odd);
    const auto outcome = AgreeOn({odd, usual, usual});
    EXPECT_THAT(TextOf(outcome),
                StartsWith(absl::StrCat(title, " mismatch in ",
                                        usual.traits().name, " #41")));
    EXPECT_THAT(TextOf(outcome),
                HasSubstr(absl::StrCat("\n  rank 0 (worker:0 CPU:0): ", value,
                                       "\n  ranks 1-2: ")));
    EXPECT_THAT(BlameOf(outcome), ElementsAre(0)) << title;
  }
}

TEST(AgreementTest, AListNamesTheTensorThatDiffers) {
  Descriptor usual = SumOf({2});
  usual.inputs.push_back({DType::kInt8, {3}});
  Descriptor odd = usual;
  odd.inputs[1].shape = {4};
  EXPECT_THAT(TextOf(AgreeOn({usual, odd})),
              EndsWith("dimension 0 of tensor 1 must be equal.\n"
                       "  rank 0: tensor 1 is int8[3]\n"
                       "  rank 1 (worker:0 CPU:1): tensor 1 is int8[4]"));
}

TEST(AgreementTest, BlamesThoseOutsideTheLargestSetAndOnATieSparesTheLowest) {
  const Descriptor a = SumOf({1});
  const Descriptor b = SumOf({2});
  const Descriptor c = SumOf({3});
  EXPECT_THAT(BlameOf(AgreeOn({a, b})), ElementsAre(1));
  EXPECT_THAT(BlameOf(AgreeOn({a, b, b})), ElementsAre(0));
  EXPECT_THAT(BlameOf(AgreeOn({a, b, c})), ElementsAre(1, 2));
  EXPECT_THAT(BlameOf(AgreeOn({a, b, b, a})), ElementsAre(1, 2));
  EXPECT_THAT(BlameOf(AgreeOn({c, b, a, a, b})), ElementsAre(0, 2, 3));
}

TEST(AgreementTest, OneAtFaultIsShownAmongManyRaggedShapes) {
  std::vector<Descriptor> table(100);
  for (int rank = 0; rank < 100; ++rank) table[rank] = GatherOf({rank, 8});
  table[97] = GatherOf({97, 9});
  const std::string text = TextOf(AgreeOn(table));
  EXPECT_THAT(text, EndsWith("\n  rank 97 (worker:48 CPU:1): float32[97,9]\n"
                             "  and 91 more"));
  EXPECT_EQ(std::count(text.begin(), text.end(), '\n'), 10);
}

TEST(AgreementTest, ABadArgumentIsBlamedEvenOnAMajority) {
  const auto outcome = AgreeOn({GatherOf({}), GatherOf({}), GatherOf({2})});
  EXPECT_TRUE(absl::IsInvalidArgument(outcome.status()));
  EXPECT_THAT(TextOf(outcome), StartsWith("Bad argument in all_gather #41"));
  EXPECT_THAT(TextOf(outcome), HasSubstr("(worker:0): float32[] is a scalar"));
  EXPECT_THAT(BlameOf(outcome), ElementsAre(0, 1));
}

TEST(AgreementTest, ARefusalNeverHasTheCodeOfABrokenGroup) {
  using Code = absl::StatusCode;
  for (const auto& [given, told] :
       {std::pair(Code::kUnimplemented, Code::kUnimplemented),
        {Code::kResourceExhausted, Code::kResourceExhausted},
        {Code::kUnavailable, Code::kInvalidArgument}}) {
    const auto outcome =
        AgreeOn({Refusing({}, absl::Status(given, "no file")), SumOf({1})});
    EXPECT_EQ(outcome.status().code(), told);
    EXPECT_THAT(TextOf(outcome),
                EndsWith("all_reduce #41 of group \"world\".\n"
                         "  rank 0 (worker:0 CPU:0): no file"));
  }
}

TEST(AgreementTest, AnOutputThatCannotHoldTheResultIsBlamed) {
  Descriptor odd = GatherOf({2});
  odd.outputs = {{DType::kFloat32, {4}}};
  const auto outcome = AgreeOn({GatherOf({3}), odd});
  EXPECT_THAT(TextOf(outcome), EndsWith("the output is float32[4], but the "
                                        "result is float32[5]"));
  EXPECT_THAT(BlameOf(outcome), ElementsAre(1));
}

TEST(AgreementTest, AResultPastTheLimitIsNoRanksFault) {
  const Descriptor most = GatherOf({kMaxCallBytes / 4});
  const auto outcome = AgreeOn({most, most});
  EXPECT_TRUE(absl::IsResourceExhausted(outcome.status()));
  EXPECT_THAT(BlameOf(outcome), ElementsAre());
}

}  // namespace
}  // namespace muster::collectives
