// Replays the collective calls of tests/cases/tensorflow/, and expects
// TensorFlow's results.

#include <algorithm>
#include <string>
#include <variant>
#include <vector>

#include "tests/cluster/canvas.h"
#include "tests/cluster/cases.h"
#include "tests/cluster/testbed.h"

namespace muster::test {
namespace {

using Results = absl::StatusOr<std::vector<Value>>;

// Passes `call` a list or a single value, whichever the case has.
template <typename Call>
Results WithInput(const Json& input, Call call) {
  if (input.is_array()) {
    std::vector<Value> values(input.size());
    std::transform(input.begin(), input.end(), values.begin(), ParseValue);
    return call(values);
  }
  const absl::StatusOr<Value> result = call(ParseValue(input));
  if (!result.ok()) return result.status();
  return std::vector{*result};
}

Results AllGather(Group& group, const Json& call, const Json& input) {
  const GatherOptions options = {.axis = call.at("axis").get<int>()};
  return WithInput(
      input, [&](const auto& nest) { return group.AllGather(nest, options); });
}

Results AllReduce(Group& group, const Json& call, const Json& input) {
  const ReduceOptions options = {
      .op = ParseReduceOp(call.at("reduction").get<std::string>()).value()};
  return WithInput(
      input, [&](const auto& nest) { return group.AllReduce(nest, options); });
}

struct Op {
  const char* name;
  Results (*call)(Group& group, const Json& call, const Json& input);
  int cases;
};
constexpr Op kOps[] = {{"all_gather", AllGather, 47},
                       {"all_reduce", AllReduce, 39},
                       {"sparse_all_reduce", AllReduce, 12}};

void Replay(Group& group, const Op& op, const Json& call) {
  SCOPED_TRACE(call.at("name").get<std::string>());
  const Json& input = call.at("inputs").at(group.rank());
  const Results results = op.call(group, call, input);
  if (call.contains("error")) {
    EXPECT_TRUE(FailedAs(results.status(), call.at("error")));
    return;
  }
  ASSERT_OK(results.status());
  const std::vector<Array> expected =
      ParseList(call.at("expect").at(group.rank()));
  ASSERT_EQ(results->size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    const Value& result = (*results)[i];
    if ((input.is_array() ? input.at(i) : input).contains("indices")) {
      EXPECT_TRUE(AddsUpTo(std::get<IndexedSlices>(result), expected[i]));
    } else {
      EXPECT_TRUE(Equals(std::get<TensorView>(result), expected[i]));
    }
  }
}

// `spread` gives each worker's share of a number of replicas.
void ReplayAll(std::vector<int> (*spread)(int),
               const cluster::Tuning& tuning = {}) {
  for (const Op& op : kOps) {
    int replayed = 0;
    for (const auto& [replicas, cases] : ReadCases(op.name)) {
      const Testbed testbed({.devices = spread(replicas), .tuning = tuning});
      Groups groups = testbed.Connect();
      for (const Json& call : cases) {
        OnEach(groups, [&](Group& group) { Replay(group, op, call); });
        ++replayed;
      }
    }
    EXPECT_EQ(replayed, op.cases) << op.name;
  }
}

std::vector<int> Uneven(int replicas) {
  return replicas == 1 ? std::vector{1} : std::vector{1, replicas - 1};
}

TEST(Conformance, OnOneWorker) {
  ReplayAll([](int replicas) { return std::vector{replicas}; });
}

TEST(Conformance, OnAWorkerEach) {
  ReplayAll([](int replicas) { return std::vector(replicas, 1); });
}

TEST(Conformance, SpreadUnevenly) { ReplayAll(Uneven); }

TEST(Conformance, InTheSmallestSegments) {
  ReplayAll(Uneven, {.segment_bytes = 16, .inline_bytes = 0});
}

}  // namespace
}  // namespace muster::test
