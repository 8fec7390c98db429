#include "collectives/agreement.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/kernels.h"
#include "collectives/limits.h"
#include "collectives/mismatch.h"

namespace muster::collectives {
namespace {

absl::Status CheckArguments(const Roster& roster, const Instance& instance,
                            const Table& table) {
  std::vector<Finding> findings;
  absl::StatusCode code = absl::StatusCode::kOk;
  // A replica that refuses a call may not have said which one it was.
  const Descriptor* named = nullptr;
  absl::Status status;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (rank == 0 || table[rank] != table[rank - 1]) {
      status = Validate(*table[rank]);
    }
    if (status.ok()) {
      if (named == nullptr) named = table[rank].get();
      continue;
    }
    if (findings.empty()) code = status.code();
    findings.push_back({rank, true, std::string(status.message())});
  }
  if (findings.empty()) return absl::OkStatus();
  const absl::string_view what =
      code == absl::StatusCode::kUnimplemented       ? "Unsupported argument"
      : code == absl::StatusCode::kResourceExhausted ? "Limit exceeded"
                                                     : "Bad argument";
  const Descriptor& titled = named != nullptr ? *named : *table[0];
  return Report(
      code, absl::StrCat(what, " in ", Title(roster, titled, instance), "."),
      roster, findings);
}

Outcome OutcomeOf(const Table& table) {
  const Descriptor& first = *table[0];
  Outcome outcome{.outputs = first.inputs};
  for (size_t i = 0; i < first.inputs.size(); ++i) {
    TensorSpec& output = outcome.outputs[i];
    if (first.traits().reduces) {
      output.dtype = FindKernel(output.dtype, first.op)->output;
    }
    if (first.traits().joins) {
      const int axis = AxisOf(first, output);
      output.shape[axis] = 0;
      for (const auto& descriptor : table) {
        outcome.lengths.push_back(descriptor->inputs[i].shape[axis]);
        output.shape[axis] += outcome.lengths.back();
      }
    }
  }
  outcome.verdict =
      first.collective == Collective::kCommit &&
      std::all_of(table.begin(), table.end(),
                  [](const auto& descriptor) { return descriptor->vote; });
  return outcome;
}

bool WithinLimits(const Specs& outputs) {
  return std::all_of(
             outputs.begin(), outputs.end(),
             [](const TensorSpec& spec) { return CheckedBytes(spec).ok(); }) &&
         BytesOf(outputs) <= kMaxCallBytes;
}

std::string CompareOutputs(const Specs& brought, const Specs& result) {
  if (brought.size() != result.size()) {
    return absl::StrCat("brought ", brought.size(), " outputs for ",
                        result.size(), " results");
  }
  const auto [mine, wanted] =
      std::mismatch(brought.begin(), brought.end(), result.begin());
  return absl::StrCat(
      brought.size() == 1 ? "the output"
                          : absl::StrCat("output ", mine - brought.begin()),
      " is ", ToString(*mine), ", but the result is ", ToString(*wanted));
}

absl::Status CheckOutputs(const Roster& roster, const Instance& instance,
                          const Table& table, const Outcome& outcome) {
  if (!WithinLimits(outcome.outputs)) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "Limit exceeded in ", Title(roster, *table[0], instance),
        ": the result would be larger than ", kMaxCallBytes, " bytes."));
  }
  std::vector<Finding> findings;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Specs& brought = table[rank]->outputs;
    if (brought.empty() || brought == outcome.outputs) continue;
    findings.push_back({rank, true, CompareOutputs(brought, outcome.outputs)});
  }
  if (findings.empty()) return absl::OkStatus();
  return Report(absl::StatusCode::kInvalidArgument,
                absl::StrCat("Output mismatch in ",
                             Title(roster, *table[0], instance), "."),
                roster, findings);
}

}  // namespace

absl::StatusOr<Outcome> Agree(const Roster& roster, const Instance& instance,
                              const Table& table) {
  if (absl::Status status = CheckArguments(roster, instance, table);
      !status.ok()) {
    return status;
  }
  for (size_t rank = 1; rank < table.size(); ++rank) {
    if (!Matches(*table[rank - 1], *table[rank])) {
      return ExplainMismatch(roster, instance, table);
    }
  }
  Outcome outcome = OutcomeOf(table);
  if (absl::Status status = CheckOutputs(roster, instance, table, outcome);
      !status.ok()) {
    return status;
  }
  return outcome;
}

}  // namespace muster::collectives
