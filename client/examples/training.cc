// Trains a linear model under any arrangement, and checks the result against a
// plain loop in one thread:
//
//   muster-training default
//   muster-training one_device cpu:1
//   muster-training mirrored cpu:0 cpu:1 cpu:2
//   muster-training central_storage cpu:0 cpu:1
//   muster run --workers 2 --devices 2 -- muster-training multi_worker_mirrored
//   MUSTER_ADDRESS=HOST:PORT muster-training remote_worker

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <iostream>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "muster/input.h"
#include "muster/strategy.h"
#include "muster/variable.h"

namespace {

using muster::Aggregation;
using muster::Synchronization;
using muster::Variable;
using Vector = std::vector<double>;
using Numbers = absl::Span<const double>;

constexpr int kFeatures = 4;
// The last batch has two examples, so a third replica gets none.
constexpr int kExamples = 98;
constexpr int kBatchSize = 16;
constexpr int kPasses = 20;
constexpr double kLearningRate = 0.2;
constexpr double kDecay = 0.9;

// The true weights are 1, 2, 3, 4, and the labels have a little noise.
struct Examples {
  Examples() {
    for (int example = 0; example < kExamples; ++example) {
      labels.push_back(0.1 * std::cos(17.0 * example));
      for (int i = 1; i <= kFeatures; ++i) {
        features.push_back(std::sin(0.7 * i * example + i));
        labels.back() += i * features.back();
      }
    }
  }

  Vector features;
  Vector labels;
};

// Sums over some examples, which add up from replica to replica.
struct Sums {
  Sums(Numbers weights, Numbers features, Numbers labels) {
    for (const double label : labels) {
      double error = -label;
      for (int i = 0; i < kFeatures; ++i) error += weights[i] * features[i];
      for (int i = 0; i < kFeatures; ++i) gradient[i] += error * features[i];
      loss += error * error;
      features.remove_prefix(kFeatures);
    }
  }

  Vector gradient = Vector(kFeatures);
  double loss = 0;
};

// Returns factor * (left - right).
Vector Scaled(double factor, Numbers left, Numbers right = Vector(kFeatures)) {
  Vector result(kFeatures);
  for (int i = 0; i < kFeatures; ++i) result[i] = factor * (left[i] - right[i]);
  return result;
}

struct Outcome {
  Vector weights = Vector(kFeatures);
  Vector average = Vector(kFeatures);
  int64_t steps = 0;
  double mean_loss = 0;  // Of the last pass.
};

Outcome TrainInOneThread(const Examples& examples) {
  Outcome model;
  for (int pass = 0; pass < kPasses; ++pass) {
    model.mean_loss = 0;
    for (int first = 0; first < kExamples; first += kBatchSize) {
      const Numbers labels =
          Numbers(examples.labels).subspan(first, kBatchSize);
      const Sums sums(model.weights,
                      Numbers(examples.features).subspan(first * kFeatures),
                      labels);
      for (int i = 0; i < kFeatures; ++i) {
        model.weights[i] -= kLearningRate * sums.gradient[i] / labels.size();
        model.average[i] -=
            (1 - kDecay) * (model.average[i] - model.weights[i]);
      }
      model.mean_loss += sums.loss / kExamples;
      ++model.steps;
    }
  }
  return model;
}

// To stay short, the rest takes results with value(), which throws on an error.
// Run turns that into a failure of its replica.

void Check(const absl::Status& status) {
  if (!status.ok()) throw absl::BadStatusOrAccess(status);
}

Vector ValueOf(const Variable& variable) {
  const muster::TensorView value = variable.Read().value();
  return {value.values<double>().begin(), value.values<double>().end()};
}

class Trainer {
 public:
  explicit Trainer(muster::Strategy& strategy) : strategy_(strategy) {}

  Outcome Train(const Examples& examples) {
    const muster::TensorView features(examples.features.data(),
                                      {kExamples, kFeatures});
    muster::Iterator batches = muster::Iterator::Sharded(
        strategy_, muster::InBatches({features, examples.labels}, kBatchSize));
    for (int pass = 0; pass < kPasses; ++pass) {
      batches.Restart();
      Check(metric_.Assign(Vector(2)));
      while (const auto batch = batches.Next().value()) {
        Check(strategy_.Run([&](muster::ReplicaContext& replica) {
          return Step(replica, (*batch)[replica]);
        }));
      }
    }
    const Vector metric = ValueOf(metric_);
    return {ValueOf(weights_), ValueOf(average_),
            global_step_.Read().value().values<int64_t>()[0],
            metric[0] / metric[1]};
  }

 private:
  absl::Status Step(muster::ReplicaContext& replica,
                    const muster::Batch& batch) {
    const Numbers labels = batch[1].values<double>();
    const Sums sums(ValueOf(weights_), batch[0].values<double>(), labels);
    const auto rows = static_cast<double>(labels.size());
    const absl::StatusOr<muster::Tensor> all_rows =
        replica.group().AllReduce(Vector{rows});
    if (!all_rows.ok()) return all_rows.status();

    // Each variable combines the replicas' updates by its own aggregation.
    const double rate = kLearningRate / all_rows->values<double>()[0];
    absl::Status status = weights_.AssignSub(Scaled(rate, sums.gradient));
    status.Update(average_.AssignSub(
        Scaled(1 - kDecay, ValueOf(average_), ValueOf(weights_))));
    status.Update(metric_.AssignAdd(Vector{sums.loss, rows}));
    status.Update(global_step_.AssignAdd(std::vector<int64_t>{1}));
    return status;
  }

  Variable Make(const muster::TensorView& initial,
                const muster::VariableOptions& options) {
    return Variable::Create(strategy_, initial, options).value();
  }

  muster::Strategy& strategy_;
  Variable weights_ = Make(
      Vector(kFeatures), {.name = "weights", .aggregation = Aggregation::kSum});
  Variable average_ =
      Make(Vector(kFeatures), {.name = "average",
                               .aggregation = Aggregation::kMean,
                               .trainable = false});
  Variable global_step_ = Make(std::vector<int64_t>{0},
                               {.name = "global_step",
                                .aggregation = Aggregation::kOnlyFirstReplica,
                                .trainable = false});
  // The total loss, and the number of examples.
  Variable metric_ =
      Make(Vector(2), {.name = "metric",
                       .synchronization = Synchronization::kOnRead,
                       .aggregation = Aggregation::kSum});
};

double Distance(const Outcome& a, const Outcome& b) {
  double most =
      std::abs(a.mean_loss - b.mean_loss) + std::abs(a.steps - b.steps);
  for (int i = 0; i < kFeatures; ++i) {
    most = std::max({most, std::abs(a.weights[i] - b.weights[i]),
                     std::abs(a.average[i] - b.average[i])});
  }
  return most;
}

bool TrainAndCompare(const muster::StrategyOptions& options) {
  muster::Strategy strategy = muster::Strategy::Create(options).value();
  const Examples examples;
  const Outcome outcome = Trainer(strategy).Train(examples);
  const double distance = Distance(outcome, TrainInOneThread(examples));
  if (strategy.cluster_resolver().is_chief) {
    std::cout << absl::StrFormat(
        "arrangement: %s\nreplicas: %d\nsteps: %d\nweights: %s\n"
        "moving average: %s\nmean loss: %g\ndifference from one thread: %.1e\n",
        NameOf(strategy.arrangement()), strategy.size(), outcome.steps,
        absl::StrJoin(outcome.weights, " "),
        absl::StrJoin(outcome.average, " "), outcome.mean_loss, distance);
  }
  return distance < 1e-12;
}

}  // namespace

int main(int argc, char** argv) {
  const absl::StatusOr<muster::Arrangement> arrangement =
      muster::ParseArrangement(argc > 1 ? argv[1] : "");
  if (!arrangement.ok()) {
    std::cerr << "Usage: muster-training ARRANGEMENT [DEVICE...]\n"
              << arrangement.status().message() << std::endl;
    return 2;
  }
  try {
    return TrainAndCompare({*arrangement, {argv + 2, argv + argc}}) ? 0 : 1;
  } catch (const absl::BadStatusOrAccess& error) {
    std::cerr << error.status().message() << std::endl;
    return 1;
  }
}
