// Replays the calls of tests/cases/tensorflow/, and expects TensorFlow's
// results.

#include <algorithm>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "nlohmann/json.hpp"
#include "tests/cluster/canvas.h"
#include "tests/cluster/reference.h"
#include "tests/cluster/testbed.h"

namespace muster::test {
namespace {

using Json = nlohmann::json;
using Results = absl::StatusOr<std::vector<Tensor>>;

Array ParseDense(const Json& value) {
  Array array = {ParseDType(value.at("dtype").get<std::string>()).value(),
                 value.at("shape").get<std::vector<int64_t>>()};
  for (const Json& element : value.at("data")) {
    if (element.is_string()) {
      array.AppendFloat(std::stod(element.get<std::string>()));
    } else if (element.is_boolean()) {
      array.AppendInteger(element.get<bool>() ? 1 : 0);
    } else if (IsIntegral(array.dtype)) {
      array.AppendInteger(element.get<int64_t>());
    } else {
      array.AppendFloat(element.get<double>());
    }
  }
  return array;
}

std::vector<Array> ParseList(const Json& value) {
  if (!value.is_array()) return {ParseDense(value)};
  std::vector<Array> arrays(value.size());
  std::transform(value.begin(), value.end(), arrays.begin(), ParseDense);
  return arrays;
}

Results AsList(const absl::StatusOr<Tensor>& result) {
  if (!result.ok()) return result.status();
  return std::vector<Tensor>{*result};
}

Results AllGather(Group& group, const Json& call, const Json& input) {
  const GatherOptions options = {.axis = call.at("axis").get<int>()};
  const std::vector<Array> arrays = ParseList(input);
  return input.is_array() ? group.AllGather(ViewsOf(arrays), options)
                          : AsList(group.AllGather(ViewOf(arrays[0]), options));
}

Results AllReduce(Group& group, const Json& call, const Json& input) {
  const ReduceOptions options = {
      .op = ParseReduceOp(call.at("reduction").get<std::string>()).value()};
  const std::vector<Array> arrays = ParseList(input);
  return input.is_array() ? group.AllReduce(ViewsOf(arrays), options)
                          : AsList(group.AllReduce(ViewOf(arrays[0]), options));
}

// A new op needs a row here, and nothing else.
struct Op {
  const char* name;
  Results (*call)(Group& group, const Json& call, const Json& input);
  int cases;
};
constexpr Op kOps[] = {{"all_gather", AllGather, 46},
                       {"all_reduce", AllReduce, 39}};

// The cases of `op` that have dense inputs, by their number of replicas.
std::map<int, std::vector<Json>> ReadCases(const Op& op) {
  std::map<int, std::vector<Json>> cases;
  std::ifstream file(MUSTER_TEST_CASES "/tensorflow/cases.jsonl");
  for (std::string line; std::getline(file, line);) {
    const Json call = Json::parse(line);
    if (call.at("op") == op.name &&
        !call.at("inputs").at(0).contains("indices")) {
      cases[call.at("replicas").get<int>()].push_back(call);
    }
  }
  return cases;
}

void Replay(Group& group, const Op& op, const Json& call) {
  SCOPED_TRACE(call.at("name").get<std::string>());
  const Results results =
      op.call(group, call, call.at("inputs").at(group.rank()));
  if (call.contains("error")) {
    EXPECT_EQ(absl::StatusCodeToString(results.status().code()),
              call.at("error").at("code").get<std::string>());
    return;
  }
  ASSERT_OK(results.status());
  const std::vector<Array> expected =
      ParseList(call.at("expect").at(group.rank()));
  ASSERT_EQ(results->size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    EXPECT_TRUE(Equals((*results)[i], expected[i]));
  }
}

// `spread` gives each worker's share of a number of replicas.
void ReplayAll(std::vector<int> (*spread)(int),
               const cluster::Tuning& tuning = {}) {
  for (const Op& op : kOps) {
    int replayed = 0;
    for (const auto& [replicas, cases] : ReadCases(op)) {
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
