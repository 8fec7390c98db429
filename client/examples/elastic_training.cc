// A training loop that loses a replica or a whole worker, goes on without it,
// takes it back, and ends with the same weights everywhere:
//
//   muster run --workers 3 --max-restarts 1 --
//       muster-elastic-training --kill-worker-at 100
//
// The survivors never restart, and there is no checkpoint.

#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <iostream>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "muster/group.h"

namespace {

constexpr int kSteps = 1000;
constexpr int kFeatures = 4;
constexpr int kExamplesPerStep = 8;
constexpr double kLearningRate = 0.1;
// How long a group that has finished waits for replicas that it has lost.
constexpr absl::Duration kPatience = absl::Seconds(10);

struct Model {
  int64_t step = 0;
  std::vector<double> weights = std::vector<double>(kFeatures);
};

// The failure to stage.
struct Crash {
  int64_t step = -1;
  bool whole_worker = false;
};

int Setting(const char* variable, int otherwise) {
  const char* text = std::getenv(variable);
  int value = 0;
  return text != nullptr && absl::SimpleAtoi(text, &value) ? value : otherwise;
}

// Least squares on this replica's examples. The true weights are 1, 2, 3, 4.
std::vector<double> Gradient(const Model& model, int rank) {
  std::vector<double> gradient(kFeatures);
  for (int example = 0; example < kExamplesPerStep; ++example) {
    const double seed = model.step * kExamplesPerStep + example + 0.37 * rank;
    double x[kFeatures];
    double error = 0;
    for (int i = 0; i < kFeatures; ++i) {
      x[i] = std::sin(seed * (i + 1));
      error += (model.weights[i] - (i + 1)) * x[i];
    }
    for (int i = 0; i < kFeatures; ++i) {
      gradient[i] += error * x[i] / kExamplesPerStep;
    }
  }
  return gradient;
}

// One member that has every committed step hands its weights to all. The others
// add nothing to the gather.
absl::Status CatchUp(muster::Group& group, Model& model) {
  const bool current = model.step == group.committed();
  const absl::StatusOr<muster::Tensor> source =
      group.AllReduce(std::vector<int>{current ? group.rank() : group.size()},
                      {.op = muster::ReduceOp::kMin});
  if (!source.ok()) return source.status();
  if (source->values<int>()[0] == group.size()) {
    return absl::DataLossError("No replica has the latest weights.");
  }
  std::vector<double> offer;
  if (source->values<int>()[0] == group.rank()) offer = model.weights;
  const absl::StatusOr<muster::Tensor> all = group.AllGather(offer);
  if (!all.ok()) return all.status();
  const absl::Span<const double> weights = all->values<double>();
  model = {group.committed(), {weights.begin(), weights.end()}};
  return absl::OkStatus();
}

// Whether `mine` is true on any replica. Daemons hear of a joiner at different
// moments and clocks differ, but all replicas must take the same turn.
absl::StatusOr<bool> Any(muster::Group& group, bool mine) {
  const absl::StatusOr<muster::Tensor> count =
      group.AllReduce(std::vector<int>{mine ? 1 : 0});
  if (!count.ok()) return count.status();
  return count->values<int>()[0] > 0;
}

absl::StatusOr<bool> SomeoneWantsIn(muster::Group& group) {
  return Any(group, group.CountJoiners().value_or(0) > 0);
}

// Whether one comes in time.
absl::StatusOr<bool> AwaitJoiner(muster::Group& group) {
  const absl::Time deadline = absl::Now() + kPatience;
  while (true) {
    absl::StatusOr<bool> joiner = SomeoneWantsIn(group);
    if (!joiner.ok() || *joiner) return joiner;
    const absl::StatusOr<bool> late = Any(group, absl::Now() >= deadline);
    if (!late.ok()) return late.status();
    if (*late) return false;
    absl::SleepFor(absl::Milliseconds(10));
  }
}

// Trains until the end, a joiner or a failure. A step is worked out in `next`,
// and reaches `model` only once the group has committed it.
absl::Status Train(muster::Group& group, const Crash& crash, Model& model,
                   Model& next) {
  while (model.step < kSteps) {
    if (model.step == crash.step) {
      const pid_t daemon = Setting("MUSTER_DAEMON_PID", 0);
      if (crash.whole_worker && daemon > 0) kill(daemon, SIGKILL);
      raise(SIGKILL);
    }
    const absl::StatusOr<bool> joiner = SomeoneWantsIn(group);
    if (!joiner.ok() || *joiner) return joiner.status();

    const absl::StatusOr<muster::Tensor> gradient = group.AllReduce(
        Gradient(model, group.rank()), {.op = muster::ReduceOp::kMean});
    if (!gradient.ok()) return gradient.status();
    next = {model.step + 1, model.weights};
    for (int i = 0; i < kFeatures; ++i) {
      next.weights[i] -= kLearningRate * gradient->values<double>()[i];
    }

    const absl::StatusOr<bool> committed = group.Commit(/*ok=*/true);
    if (!committed.ok()) return committed.status();
    if (!*committed) return absl::UnavailableError("The group is broken.");
    model = next;
  }
  return absl::OkStatus();
}

absl::Status CheckIdentical(muster::Group& group, const Model& model,
                            int everyone) {
  const absl::StatusOr<muster::Tensor> all = group.AllGather(model.weights);
  if (!all.ok()) return all.status();
  for (int i = 0; i < group.size() * kFeatures; ++i) {
    if (all->values<double>()[i] != model.weights[i % kFeatures]) {
      return absl::DataLossError("The replicas' weights differ.");
    }
  }
  if (group.rank() == 0) {
    std::cout
        << absl::StrFormat(
               "step %d: the weights are identical on %d of %d replicas: %s",
               model.step, group.size(), everyone,
               absl::StrJoin(model.weights, " "))
        << std::endl;
  }
  return absl::OkStatus();
}

absl::Status Run(const Crash& crash) {
  absl::StatusOr<muster::Group> group = muster::Group::Connect();
  if (!group.ok()) return group.status();
  const int everyone = Setting("WORLD_SIZE", group->size());
  Model model;
  while (true) {
    const int64_t epoch = group->epoch();
    if (group->rank() == 0) {
      std::cout << absl::StrFormat("step %d: epoch %d has %d of %d replicas",
                                   group->committed(), epoch, group->size(),
                                   everyone)
                << std::endl;
    }
    Model next;
    absl::Status status = CatchUp(*group, model);
    if (status.ok()) status = Train(*group, crash, model, next);
    if (status.ok() && model.step == kSteps) {
      const absl::StatusOr<bool> joiner =
          group->size() < everyone ? AwaitJoiner(*group) : false;
      if (joiner.ok() && !*joiner)
        return CheckIdentical(*group, model, everyone);
      status = joiner.status();
    }
    if (!status.ok() && !absl::IsUnavailable(status)) return status;
    if (!status.ok() && group->rank() == 0) {
      std::cout << "step " << model.step << ": " << status.message()
                << std::endl;
    }

    // Half of the replicas may train on.
    const absl::StatusOr<int64_t> committed =
        group->Reform({.min_size = (everyone + 1) / 2});
    if (!committed.ok()) return committed.status();
    // If the group broke during a vote, this is the verdict. A replica that has
    // missed an epoch catches up as a joiner does.
    if (next.step == *committed && group->epoch() == epoch + 1) model = next;
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string flag = argc > 1 ? argv[1] : "";
  Crash crash = {.whole_worker = flag == "--kill-worker-at"};
  if (argc > 1 &&
      (argc != 3 || (!crash.whole_worker && flag != "--kill-replica-at") ||
       !absl::SimpleAtoi(argv[2], &crash.step))) {
    std::cerr << "Usage: muster-elastic-training "
                 "[--kill-replica-at STEP | --kill-worker-at STEP]\n";
    return 2;
  }
  // Only the last rank crashes, and only in its first life.
  if (Setting("RANK", 0) != Setting("WORLD_SIZE", 1) - 1 ||
      Setting("MUSTER_RESTART_COUNT", 0) > 0) {
    crash = {};
  }
  const absl::Status status = Run(crash);
  if (!status.ok()) std::cerr << status.message() << std::endl;
  return status.ok() ? 0 : 1;
}
