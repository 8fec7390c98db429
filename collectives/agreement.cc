#include "collectives/agreement.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/gpu/engine_choice.h"
#include "collectives/limits.h"
#include "collectives/mismatch.h"
#include "collectives/outcome.h"

namespace muster::collectives {
namespace {

absl::Status CheckArguments(const Roster& roster, const Instance& instance,
                            const Table& table) {
  std::vector<Finding> findings;
  absl::StatusCode code = absl::StatusCode::kOk;
  // A replica that refuses a call may not have said which one it was.
  const Descriptor* sound = nullptr;
  for (int rank = 0; rank < roster.size(); ++rank) {
    if (table[rank] == nullptr) continue;
    const absl::Status status = Validate(*table[rank], rank, roster.size());
    if (status.ok()) {
      if (sound == nullptr) sound = table[rank].get();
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
  const Descriptor& titled =
      sound != nullptr ? *sound : *table[findings[0].rank];
  return Report(
      code, absl::StrCat(what, " in ", Title(roster, titled, instance), "."),
      roster, findings);
}

bool WithinLimits(const Outcome& outcome) {
  return std::all_of(
             outcome.outputs.begin(), outcome.outputs.end(),
             [](const TensorSpec& spec) { return CheckedBytes(spec).ok(); }) &&
         BytesOf(outcome.outputs) <= kMaxCallBytes;
}

// What is wrong with the outputs that a replica brought, if anything.
std::string CompareOutputs(const Specs& brought, const Specs& result) {
  if (brought.empty() || brought == result) return "";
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

absl::Status ReportOutputs(const Roster& roster, const Descriptor& descriptor,
                           const Instance& instance,
                           const std::vector<Finding>& findings) {
  return Report(absl::StatusCode::kInvalidArgument,
                absl::StrCat("Output mismatch in ",
                             Title(roster, descriptor, instance), "."),
                roster, findings);
}

absl::Status CheckOutputs(const Roster& roster, const Instance& instance,
                          const Table& table, const Agreement& agreement) {
  if (!std::all_of(agreement.outcomes.begin(), agreement.outcomes.end(),
                   WithinLimits)) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "Limit exceeded in ", Title(roster, *table[0], instance),
        ": the result would be larger than ", kMaxCallBytes, " bytes."));
  }
  std::vector<Finding> findings;
  for (int rank = 0; rank < roster.size(); ++rank) {
    const Descriptor& descriptor = *table[rank];
    std::string text =
        CompareOutputs(descriptor.outputs, agreement.For(rank).outputs);
    if (descriptor.collective == Collective::kScatter &&
        !descriptor.splits.empty() &&
        descriptor.splits != table[descriptor.root]->splits) {
      text = "its splits are not the root's";
    }
    if (!text.empty()) findings.push_back({rank, true, std::move(text)});
  }
  return findings.empty()
             ? absl::OkStatus()
             : ReportOutputs(roster, *table[0], instance, findings);
}

Path ChoosePath(const Roster& roster, const Table& table, bool rides) {
  if (TakesNccl(roster, table)) return Path::kNccl;
  // Replicas that ask for a ring or for padding get it at any size. Output for
  // a GPU must wait for its stream, which only a lane can do.
  const bool is_inline =
      rides && table[0]->hint != Hint::kRing && !table[0]->padded &&
      std::none_of(table.begin(), table.end(),
                   [](const auto& descriptor) { return descriptor->on_gpu; });
  return is_inline ? Path::kInline : Path::kLane;
}

}  // namespace

absl::StatusOr<Agreement> Agree(const Roster& roster, const Instance& instance,
                                const Table& table, bool rides) {
  if (absl::Status status = CheckArguments(roster, instance, table);
      !status.ok()) {
    return status;
  }
  for (size_t rank = 1; rank < table.size(); ++rank) {
    if (!Matches(*table[rank - 1], *table[rank])) {
      return ExplainMismatch(roster, instance, table);
    }
  }
  const Path path = ChoosePath(roster, table, rides);
  Agreement agreement{path, OutcomesOf(table, path)};
  if (absl::Status status = CheckOutputs(roster, instance, table, agreement);
      !status.ok()) {
    return status;
  }
  return agreement;
}

absl::StatusOr<Outcome> AgreePair(const Roster& roster, const Table& table,
                                  int from, int to) {
  if (absl::Status status = CheckArguments(roster, {}, table); !status.ok()) {
    return status;
  }
  const Descriptor& send = *table[from];
  if (!Matches(send, *table[to])) return ExplainMismatch(roster, {}, table);
  for (const int rank : {from, to}) {
    std::string text = CompareOutputs(table[rank]->outputs,
                                      rank == to ? send.inputs : Specs());
    if (text.empty()) continue;
    return ReportOutputs(roster, send, {}, {{rank, true, std::move(text)}});
  }
  return Outcome{.outputs = send.inputs, .source = from};
}

}  // namespace muster::collectives
