// `muster bench`: times a collective from the client's call to its return.

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "client/cli/bench/bench_report.h"
#include "client/cli/bench/bench_values.h"
#include "client/launch/host_daemon.h"
#include "client/os/process.h"
#include "cluster/spec/diagnostic.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"
#include "collectives/kernels/kernels.h"
#include "collectives/tensor/tensor_copy.h"
#include "muster/group.h"

namespace muster::cli {
namespace {

struct Settings {
  bool gather = false;
  bool shared = false;
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  Hint hint = Hint::kAuto;
  std::optional<int> iterations;
  // Elements of each replica's input, for each row.
  std::vector<int64_t> lengths;
};

absl::StatusOr<int64_t> ParseSize(absl::string_view text) {
  constexpr std::pair<const char*, int> kShifts[] = {
      {"", 0},   {"b", 0},    {"k", 10}, {"kib", 10},
      {"m", 20}, {"mib", 20}, {"g", 30}, {"gib", 30}};
  const absl::string_view digits =
      text.substr(0, text.find_first_not_of(" 0123456789"));
  const std::string unit = absl::AsciiStrToLower(text.substr(digits.size()));
  for (const auto& [name, shift] : kShifts) {
    int64_t count = 0;
    if (unit != name || !absl::SimpleAtoi(digits, &count) || count == 0)
      continue;
    if (count <= collectives::kMaxCallBytes >> shift) return count << shift;
    return absl::InvalidArgumentError(
        absl::StrCat("--sizes: ", text, " is more than a call's limit of ",
                     collectives::kMaxCallBytes >> 30, " GiB."));
  }
  return absl::InvalidArgumentError(
      absl::StrCat("--sizes: ", cluster::Quoted(text),
                   " is not a size such as 8, 64KiB, 16MiB or 1GiB."));
}

absl::StatusOr<Settings> ParseSettings(const BenchFlags& flags) {
  const absl::StatusOr<DType> dtype = ParseDType(flags.dtype);
  if (!dtype.ok()) return BadFlag("--dtype", dtype.status());
  const absl::StatusOr<ReduceOp> op = ParseReduceOp(flags.op);
  if (!op.ok()) return BadFlag("--op", op.status());
  const absl::StatusOr<Hint> hint = ParseHint(flags.hint);
  if (!hint.ok()) return BadFlag("--hint", hint.status());
  const bool gather = flags.collective == "all-gather";
  if (const absl::Status status = collectives::CheckReduction(*dtype, *op);
      !gather && !status.ok()) {
    return absl::InvalidArgumentError(absl::StrCat(
        IsFloat8(*dtype) ? "--dtype: " : "--op: ", status.message(), "."));
  }
  Settings settings = {.gather = gather,
                       .shared = flags.memory == "shared",
                       .dtype = *dtype,
                       .op = *op,
                       .hint = *hint,
                       .iterations = flags.iterations};
  for (const absl::string_view text : absl::StrSplit(flags.sizes, ',')) {
    MUSTER_ASSIGN_OR_RETURN(const int64_t bytes, ParseSize(text));
    settings.lengths.push_back((bytes - 1) / SizeOf(*dtype) + 1);
  }
  return settings;
}

// One replica's part in the benchmark.
class Benchmark {
 public:
  Benchmark(const Settings& settings, Group& group)
      : settings_(settings),
        group_(group),
        mine_(BenchValues::OfRank(settings.dtype, settings.op, group.rank())) {
    if (!settings.gather) {
      expected_.push_back(
          BenchValues::Reduced(settings.dtype, settings.op, group.size()));
      return;
    }
    for (int rank = 0; rank < group.size(); ++rank) {
      expected_.push_back(
          BenchValues::OfRank(settings.dtype, settings.op, rank));
    }
  }

  absl::StatusOr<BenchRow> Measure(int64_t length) {
    MUSTER_ASSIGN_OR_RETURN(const Tensor input,
                            Allocate(length, settings_.dtype));
    const DType result_dtype = expected_.front().dtype();
    MUSTER_ASSIGN_OR_RETURN(
        const Tensor output,
        !settings_.gather && result_dtype == settings_.dtype
            ? input
            : Allocate(length * std::ssize(expected_), result_dtype));

    // The count depends on no clock, so every rank makes the same calls.
    const int iterations = settings_.iterations.value_or(std::clamp<int64_t>(
        (int64_t{512} << 20) / output.num_bytes(), 10, 1000));
    const int warm_up = std::max(2, iterations / 10);
    std::vector<double> seconds;
    for (int round = 0; round < warm_up + iterations; ++round) {
      MUSTER_RETURN_IF_ERROR(Fill(input, round));
      MUSTER_ASSIGN_OR_RETURN(const double time, TimeCall(input, output));
      MUSTER_RETURN_IF_ERROR(Check(output, round));
      if (round >= warm_up) seconds.push_back(time);
    }
    MUSTER_ASSIGN_OR_RETURN(const Tensor slowest,
                            group_.AllReduce(seconds, {.op = ReduceOp::kMax,
                                                       .out = Tensor(seconds),
                                                       .name = "times"}));
    return Summarize(settings_.gather, group_.size(), input.num_bytes(),
                     std::move(seconds));
  }

 private:
  absl::StatusOr<Tensor> Allocate(int64_t length, DType dtype) {
    return settings_.shared ? group_.Empty({length}, dtype)
                            : Tensor::Empty({length}, dtype, group_.gpu());
  }

  absl::Status Fill(const Tensor& input, int round) {
    MUSTER_ASSIGN_OR_RETURN(
        const Tensor values,
        input.gpu() ? Tensor::Empty(input.shape(), input.dtype()) : input);
    mine_.Fill(values, round);
    return input.gpu() ? collectives::CopyNow(values, input) : absl::OkStatus();
  }

  // The barriers keep every rank's filling and checking out of every rank's
  // time.
  absl::StatusOr<double> TimeCall(const Tensor& input, const Tensor& output) {
    const GatherOptions gather = {.out = output, .hint = settings_.hint};
    const ReduceOptions reduce = {
        .op = settings_.op, .out = output, .hint = settings_.hint};
    MUSTER_RETURN_IF_ERROR(group_.Barrier());
    const auto start = std::chrono::steady_clock::now();
    const absl::StatusOr<Tensor> result = settings_.gather
                                              ? group_.AllGather(input, gather)
                                              : group_.AllReduce(input, reduce);
    const std::chrono::duration<double> time =
        std::chrono::steady_clock::now() - start;
    if (!result.ok()) return result.status();
    MUSTER_RETURN_IF_ERROR(group_.Barrier());
    return time.count();
  }

  absl::Status Check(const Tensor& output, int round) const {
    if (output.gpu()) {
      const absl::StatusOr<Tensor> copy = Tensor::CopyOf(output);
      return copy.ok() ? Check(*copy, round) : copy.status();
    }
    const int64_t length = output.num_elements() / std::ssize(expected_);
    int64_t start = 0;
    for (const BenchValues& part : expected_) {
      if (const std::optional<int64_t> wrong =
              part.FindWrong(output.Slice(0, start, start + length), round)) {
        return absl::DataLossError(
            absl::StrCat("Wrong result on rank ", group_.rank(), ": element ",
                         start + *wrong, " of ", output.num_elements(),
                         " in round ", round, "."));
      }
      start += length;
    }
    return absl::OkStatus();
  }

  const Settings& settings_;
  Group& group_;
  BenchValues mine_;
  // The equal parts of the result: one for each rank of a gather, or just one.
  std::vector<BenchValues> expected_;
};

absl::Status RunAsReplica(const BenchFlags& flags, const Settings& settings) {
  MUSTER_ASSIGN_OR_RETURN(Group group, Group::Connect());
  const bool on_gpu = group.gpu().has_value();
  const bool table = group.rank() == 0 && !flags.json;
  absl::Status printed;
  if (table) printed = Print(FormatBenchHeading(flags, group.size(), on_gpu));

  Benchmark benchmark(settings, group);
  std::vector<BenchRow> rows;
  for (const int64_t length : settings.lengths) {
    MUSTER_ASSIGN_OR_RETURN(const BenchRow row, benchmark.Measure(length));
    rows.push_back(row);
    if (table) printed.Update(Print(FormatBenchRow(row)));
  }
  if (group.rank() == 0 && flags.json) {
    printed = Print(FormatBenchJson(flags, group.size(), on_gpu, rows));
  }
  return printed;
}

int RunOnLocalCluster(const BenchFlags& flags) {
  std::vector<std::string> command = {client::ThisProgram(),
                                      "bench",
                                      "--collective=" + flags.collective,
                                      "--sizes=" + flags.sizes,
                                      "--dtype=" + flags.dtype,
                                      "--op=" + flags.op,
                                      "--hint=" + flags.hint,
                                      "--memory=" + flags.memory};
  if (flags.iterations.has_value()) {
    command.push_back(absl::StrCat("--iterations=", *flags.iterations));
  }
  if (flags.json) command.emplace_back("--json");
  return Run({.workers = flags.workers.value_or(2),
              .devices = flags.devices,
              .prefix = false,
              .command = std::move(command)});
}

}  // namespace

int Bench(const BenchFlags& flags) {
  const absl::StatusOr<Settings> settings = ParseSettings(flags);
  if (!settings.ok()) return Fail(settings.status(), kBadUsage);
  if (!client::IsPartOfJob()) return RunOnLocalCluster(flags);
  if (flags.workers.has_value() || !flags.devices.empty()) {
    Say("--workers and --devices start a cluster, but MUSTER_ADDRESS or a "
        "launcher makes this a replica of another.");
    return kBadUsage;
  }
  const absl::Status status = RunAsReplica(flags, *settings);
  return status.ok() ? 0 : Fail(status);
}

}  // namespace muster::cli
