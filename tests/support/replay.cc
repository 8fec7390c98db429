#include "tests/support/replay.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "muster/gradients.h"
#include "muster/variable.h"
#include "tests/support/canvas.h"
#include "tests/support/cases.h"
#include "tests/support/testbed.h"

namespace muster::test {
namespace {

using Results = absl::StatusOr<std::vector<Value>>;

// Passes `call` a list or a single value, whichever the case has.
template <typename Call>
Results WithInput(const Json& input, std::optional<Gpu> gpu, Call call) {
  if (input.is_array()) {
    std::vector<Value> values;
    for (const Json& item : input) values.push_back(ParseValue(item, gpu));
    return call(values);
  }
  const absl::StatusOr<Value> result = call(ParseValue(input, gpu));
  if (!result.ok()) return result.status();
  return std::vector{*result};
}

GatherOptions GatherOptionsOf(const Json& call) {
  return {.axis = call.at("axis").get<int>()};
}

ReduceOptions ReduceOptionsOf(const Json& call) {
  ReduceOptions options = {
      .op = ParseReduceOp(call.at("reduction").get<std::string>()).value()};
  if (!call.at("axis").is_null()) options.axis = call.at("axis").get<int>();
  return options;
}

void ExpectNear(const absl::StatusOr<TensorView>& actual, const Array& expected,
                double tolerance) {
  ASSERT_OK(actual.status());
  if (tolerance == 0) {
    EXPECT_TRUE(Equals(*actual, expected));
    return;
  }
  ASSERT_EQ(actual->dtype(), expected.dtype);
  ASSERT_EQ(actual->shape(), ViewOf(expected).shape());
  const Array found = ArrayOf(*actual);
  for (int64_t i = 0; i < actual->num_elements(); ++i) {
    const double got = FloatAt(found, i);
    const double wanted = FloatAt(expected, i);
    if (got == wanted || (std::isnan(got) && std::isnan(wanted))) continue;
    EXPECT_NEAR(got, wanted, tolerance);
  }
}

void ExpectResults(const Results& results, const Json& call, int rank,
                   std::optional<Gpu> gpu) {
  if (call.contains("error")) {
    EXPECT_TRUE(FailedAs(results.status(), call.at("error")));
    return;
  }
  ASSERT_OK(results.status());
  const Json& input = call.at("inputs").at(rank);
  const std::vector<Array> expected = ParseList(call.at("expect").at(rank));
  ASSERT_EQ(results->size(), expected.size());
  for (size_t i = 0; i < expected.size(); ++i) {
    const Value& result = (*results)[i];
    if ((input.is_array() ? input.at(i) : input).contains("indices")) {
      EXPECT_TRUE(AddsUpTo(std::get<IndexedSlices>(result), expected[i]));
      EXPECT_EQ(std::get<IndexedSlices>(result).values.gpu(), gpu);
    } else {
      ExpectNear(std::get<TensorView>(result), expected[i],
                 call.value("tolerance", 0.0));
      EXPECT_EQ(std::get<TensorView>(result).gpu(), gpu);
    }
  }
}

// A call that each replica makes.
void ReplayOn(Group& group, const Json& call) {
  const std::string op = call.at("op");
  const bool gathers = op.starts_with("all_gather");
  std::vector<int64_t> sizes;
  Results results = WithInput(
      call.at("inputs").at(group.rank()), group.gpu(), [&](const auto& input) {
        if (!gathers) return group.AllReduce(input, ReduceOptionsOf(call));
        GatherOptions options = GatherOptionsOf(call);
        options.sizes = &sizes;
        return group.AllGather(input, options);
      });
  if (op.ends_with("_grad")) {
    results = WithInput(
        call.at("upstream").at(group.rank()), group.gpu(), [&](const auto& dy) {
          return gathers
                     ? AllGatherGradient(group, dy, GatherOptionsOf(call).axis,
                                         sizes)
                     : AllReduceGradient(group, dy, ReduceOptionsOf(call).op);
        });
  }
  ExpectResults(results, call, group.rank(), group.gpu());
}

// A strategy's call in cross-replica context.
void ReplayAcross(Strategy& strategy, const Json& call) {
  std::vector<std::optional<Gpu>> gpus(call.at("inputs").size());
  EXPECT_OK(strategy.Run([&](ReplicaContext& replica) {
    gpus[replica.rank()] = replica.group().gpu();
  }));
  const PerReplica<Value> values = strategy.Distribute([&](int rank) {
    return ParseValue(call.at("inputs").at(rank), gpus[rank]);
  });
  const int first = strategy.local_ranks().front();
  const absl::StatusOr<Value> result =
      call.at("op") == "gather"
          ? strategy.Gather(values, GatherOptionsOf(call))
          : strategy.Reduce(values, ReduceOptionsOf(call));
  ExpectResults(result.ok() ? Results({*result}) : result.status(), call, first,
                gpus[first]);
}

// The inputs are the copies of a sync-on-read variable.
void ReplayFromVariable(Strategy& strategy, const Json& call) {
  const Json& inputs = call.at("inputs");
  Variable variable =
      Variable::Create(strategy, ParseTensor(inputs.at(0)),
                       {.synchronization = Synchronization::kOnRead,
                        .aggregation = Aggregation::kSum})
          .value();
  EXPECT_OK(strategy.Run([&](ReplicaContext& replica) {
    EXPECT_OK(variable.Assign(ParseTensor(inputs.at(replica.rank()))));
    const Value sum =
        replica.group()
            .AllReduce(Value(variable.Read().value()), ReduceOptionsOf(call))
            .value();
    ExpectResults(std::vector{sum}, call, replica.rank(), /*gpu=*/{});
  }));
}

absl::Status Update(Strategy& strategy, Variable& variable, const Json& step) {
  const auto method = step.at("method") == "assign" ? &Variable::Assign
                      : step.at("method") == "assign_add"
                          ? &Variable::AssignAdd
                          : &Variable::AssignSub;
  if (step.at("context") != "replica") {
    return (variable.*method)(ParseTensor(step.at("value")), {});
  }
  return strategy.Run([&](ReplicaContext& replica) {
    return (variable.*method)(ParseTensor(step.at("values").at(replica.rank()),
                                          replica.group().gpu()),
                              {});
  });
}

void ExpectState(const Strategy& strategy, const Variable& variable,
                 const Json& step, double tolerance) {
  for (size_t i = 0; i < strategy.local_ranks().size(); ++i) {
    const DeviceScope scope(strategy.local_devices()[i]);
    ExpectNear(variable.Read(),
               ParseDense(step.at("components").at(strategy.local_ranks()[i])),
               tolerance);
  }
  if (step.contains("read_error")) {
    EXPECT_TRUE(FailedAs(variable.Read().status(), step.at("read_error")));
    return;
  }
  ExpectNear(variable.Save(), ParseDense(step.at("read")), tolerance);
  // The case was recorded in one process, which read its own first copy.
  const bool copies_differ = variable.aggregation() == Aggregation::kNone;
  ExpectNear(
      variable.Read(),
      ParseDense(copies_differ
                     ? step.at("components").at(strategy.local_ranks().front())
                     : step.at("read")),
      tolerance);
}

void ReplayVariable(Strategy& strategy, const Json& call) {
  const std::map<std::string, Aggregation> aggregations = {
      {"none", Aggregation::kNone},
      {"sum", Aggregation::kSum},
      {"mean", Aggregation::kMean},
      {"only_first_replica", Aggregation::kOnlyFirstReplica}};
  absl::StatusOr<Variable> variable = Variable::Create(
      strategy, ParseTensor(call.at("initial")),
      {.synchronization = call.at("synchronization") == "on_read"
                              ? Synchronization::kOnRead
                              : Synchronization::kOnWrite,
       .aggregation = aggregations.at(call.at("aggregation"))});
  absl::Status status = variable.status();
  for (const Json& step : call.at("steps")) {
    ASSERT_OK(status);
    EXPECT_EQ(variable->trainable(), call.at("trainable").get<bool>());
    status = Update(strategy, *variable, step);
    ExpectState(strategy, *variable, step, call.value("tolerance", 0.0));
  }
  if (call.contains("error")) {
    EXPECT_TRUE(FailedAs(status, call.at("error")));
  } else {
    EXPECT_OK(status);
  }
}

}  // namespace

void Replay(Strategy& strategy, const Json& call) {
  const std::string name = call.at("name");
  SCOPED_TRACE(name);
  const std::string op = call.at("op");
  if (op == "variable") return ReplayVariable(strategy, call);
  if (op == "gather" || op == "reduce") return ReplayAcross(strategy, call);
  if (call.contains("source")) return ReplayFromVariable(strategy, call);
  EXPECT_OK(strategy.Run([&](ReplicaContext& replica) {
    SCOPED_TRACE(name);
    ReplayOn(replica.group(), call);
  }));
}

}  // namespace muster::test
