#include "collectives/agreement/agreement.h"

#include <algorithm>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/agreement/engine_choice.h"
#include "collectives/agreement/flexible_inputs.h"
#include "collectives/agreement/mismatch.h"
#include "collectives/agreement/outcome.h"
#include "collectives/agreement/requested_checks.h"
#include "collectives/base/limits.h"
#include "collectives/base/status_macros.h"

namespace muster::collectives {
namespace {

absl::Status CheckArguments(const GroupView& view, const Instance& instance,
                            const Table& table) {
  std::vector<Finding> findings;
  absl::StatusCode code = absl::StatusCode::kOk;
  // A replica that refuses a call may not have said which one it was.
  const Descriptor* sound = nullptr;
  for (int rank = 0; rank < view.size(); ++rank) {
    if (table[rank] == nullptr) continue;
    const absl::Status status = Validate(*table[rank], rank, view.size());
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
  return ErrorWithSites(
      code, absl::StrCat(what, " in ", Title(view, titled, instance), "."),
      view, table, std::move(findings));
}

bool HasFlexibleInputs(const Table& table) {
  return std::any_of(table.begin(), table.end(), [](const auto& descriptor) {
    return descriptor != nullptr && !descriptor->flexible.empty();
  });
}

std::shared_ptr<const std::string> NoteOf(
    const std::shared_ptr<const Descriptor>& source) {
  return {source, &source->note};
}

bool WithinLimits(const Outcome& outcome) {
  return std::all_of(
             outcome.outputs.begin(), outcome.outputs.end(),
             [](const TensorSpec& spec) { return CheckedBytes(spec).ok(); }) &&
         BytesOf(outcome.outputs) <= kMaxCallBytes;
}

// What is wrong with the outputs that a replica brought, if anything.
std::string CompareOutputs(const Descriptor& descriptor, const Specs& result) {
  const Specs& brought = descriptor.outputs;
  if (brought.empty() || brought == result) return "";
  if (brought.size() != result.size()) {
    return absl::StrCat("brought ", brought.size(), " outputs for ",
                        result.size(), " results");
  }
  const auto [mine, wanted] =
      std::mismatch(brought.begin(), brought.end(), result.begin());
  const size_t position = mine - brought.begin();
  return AtInput(descriptor, position,
                 absl::StrCat(brought.size() == 1 || !descriptor.paths.empty()
                                  ? "the output"
                                  : absl::StrCat("output ", position),
                              " is ", ToString(*mine), ", but the result is ",
                              ToString(*wanted)));
}

absl::Status ReportOutputs(const GroupView& view, const Descriptor& descriptor,
                           const Instance& instance, const Table& table,
                           std::vector<Finding> findings) {
  return ErrorWithSites(absl::StatusCode::kInvalidArgument,
                        absl::StrCat("Output mismatch in ",
                                     Title(view, descriptor, instance), "."),
                        view, table, std::move(findings));
}

// Either rank of a pair may be the one that is wrong.
absl::Status CheckReceiveSplits(const GroupView& view, const Instance& instance,
                                const Table& table,
                                const Agreement& agreement) {
  std::map<int, std::string> texts;  // By rank, of its first such pair.
  for (int rank = 0; rank < view.size(); ++rank) {
    const std::vector<int64_t>& expected = table[rank]->receive_splits;
    const auto [wanted, sent] = std::mismatch(
        expected.begin(), expected.end(), agreement.For(rank).lengths.begin());
    if (wanted == expected.end()) continue;
    const auto sender = static_cast<int>(wanted - expected.begin());
    texts[rank] = absl::StrCat("expects a length of ", *wanted, " from rank ",
                               sender, ", which sends ", *sent);
    texts.try_emplace(
        sender, absl::StrCat("sends a length of ", *sent, " to rank ", rank));
  }
  if (texts.empty()) return absl::OkStatus();
  std::vector<Finding> findings;
  findings.reserve(texts.size());
  for (const auto& [rank, text] : texts) findings.push_back({rank, true, text});
  return ErrorWithSites(
      absl::StatusCode::kInvalidArgument,
      absl::StrCat("Split mismatch in ", Title(view, *table[0], instance), "."),
      view, table, std::move(findings));
}

absl::Status CheckOutputs(const GroupView& view, const Instance& instance,
                          const Table& table, const Agreement& agreement) {
  if (!std::all_of(agreement.outcomes.begin(), agreement.outcomes.end(),
                   WithinLimits)) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "Limit exceeded in ", Title(view, *table[0], instance),
        ": the result would be larger than ", kMaxCallBytes, " bytes."));
  }
  std::vector<Finding> findings;
  for (int rank = 0; rank < view.size(); ++rank) {
    const Descriptor& descriptor = *table[rank];
    std::string text = CompareOutputs(descriptor, agreement.For(rank).outputs);
    if (descriptor.collective == Collective::kScatter &&
        !descriptor.splits.empty() &&
        descriptor.splits != table[descriptor.root]->splits) {
      text = "its splits are not the root's";
    }
    if (!text.empty()) findings.push_back({rank, true, std::move(text)});
  }
  return findings.empty() ? absl::OkStatus()
                          : ReportOutputs(view, *table[0], instance, table,
                                          std::move(findings));
}

bool AreSmall(const GroupView& view, const Table& table) {
  for (int rank = 0; rank < view.size(); ++rank) {
    if (InputBytesOf(*table[rank]) >
        view.InlineLimit(view.members[rank].worker)) {
      return false;
    }
  }
  return true;
}

Path ChoosePath(const GroupView& view, const Table& table, bool is_inline) {
  if (TakesNccl(view, table)) return Path::kNccl;
  // Replicas that ask for a ring or for padding get it at any size. Output for
  // a GPU must wait for its stream, which only a pipeline can do.
  const bool stays_inline =
      is_inline && table[0]->hint != Hint::kRing && !table[0]->padded &&
      std::none_of(table.begin(), table.end(),
                   [](const auto& descriptor) { return descriptor->on_gpu; });
  return stays_inline ? Path::kInline : Path::kPipeline;
}

// For valid descriptors, whose inputs are taken as they are.
absl::StatusOr<Agreement> AgreeAsGiven(const GroupView& view,
                                       const Instance& instance,
                                       const Table& table, bool is_inline) {
  for (size_t rank = 1; rank < table.size(); ++rank) {
    if (!Matches(*table[rank - 1], *table[rank])) {
      return ExplainMismatch(view, instance, table);
    }
  }
  MUSTER_RETURN_IF_ERROR(CompareSites(view, instance, table));
  MUSTER_RETURN_IF_ERROR(CompareDigests(view, instance, table));
  const Path path = ChoosePath(view, table, is_inline);
  // Whether small inputs went inline depends on what else was in flight, and a
  // result must not.
  const bool small = AreSmall(view, table);
  Agreement agreement{path, OutcomesOf(table, small ? Path::kInline : path)};
  agreement.small = small;
  MUSTER_RETURN_IF_ERROR(CheckReceiveSplits(view, instance, table, agreement));
  MUSTER_RETURN_IF_ERROR(CheckOutputs(view, instance, table, agreement));
  return agreement;
}

absl::StatusOr<Agreement> AgreeAdapted(const GroupView& view,
                                       const Instance& instance,
                                       const Table& given, bool is_inline) {
  auto [table, objections] = AdaptInputs(given);
  if (!objections.empty()) {
    return ErrorWithSites(
        absl::StatusCode::kInvalidArgument,
        absl::StrCat("Bad argument in ", Title(view, *given[0], instance), "."),
        view, given, std::move(objections));
  }
  // An input may have grown past a limit.
  MUSTER_RETURN_IF_ERROR(CheckArguments(view, instance, table));
  for (int rank = 0; rank < view.size(); ++rank)
    is_inline &= !MustConvert(*given[rank], *table[rank]);
  MUSTER_ASSIGN_OR_RETURN(Agreement agreement,
                          AgreeAsGiven(view, instance, table, is_inline));
  for (int rank = 0; rank < view.size(); ++rank) {
    const bool converts = MustConvert(*given[rank], *table[rank]);
    if (!converts && !HasPlaceholder(*given[rank])) continue;
    if (agreement.outcomes.size() < given.size())
      agreement.outcomes.resize(given.size(), Outcome(agreement.For(0)));
    Outcome& outcome = agreement.outcomes[rank];
    if (converts) {
      outcome.inputs.assign(table[rank]->inputs.begin(),
                            table[rank]->inputs.end());
    } else {
      outcome.note = NoteOf(given[given[rank]->root]);
    }
  }
  agreement.adapted = std::move(table);
  return agreement;
}

absl::StatusOr<Outcome> AgreeSendAsGiven(const GroupView& view,
                                         const Table& table, int from, int to) {
  const Descriptor& send = *table[from];
  if (!Matches(send, *table[to])) return ExplainMismatch(view, {}, table);
  for (const int rank : {from, to}) {
    std::string text =
        CompareOutputs(*table[rank], rank == to ? send.inputs : Specs());
    if (text.empty()) continue;
    std::vector<Finding> findings = {
        {rank, true, std::move(text)},
        {from + to - rank, false, rank == to ? "sends it" : "receives it"}};
    std::ranges::sort(findings, {}, &Finding::rank);
    return ReportOutputs(view, send, {}, table, std::move(findings));
  }
  return Outcome{.outputs = send.inputs, .source = from};
}

}  // namespace

absl::StatusOr<Agreement> Agree(const GroupView& view, const Instance& instance,
                                const Table& table, bool is_inline) {
  MUSTER_RETURN_IF_ERROR(CheckArguments(view, instance, table));
  return HasFlexibleInputs(table)
             ? AgreeAdapted(view, instance, table, is_inline)
             : AgreeAsGiven(view, instance, table, is_inline);
}

absl::StatusOr<Outcome> AgreeSend(const GroupView& view, const Table& table,
                                  int from, int to) {
  MUSTER_RETURN_IF_ERROR(CheckArguments(view, {}, table));
  if (!HasPlaceholder(*table[to]))
    return AgreeSendAsGiven(view, table, from, to);
  absl::StatusOr<Outcome> outcome =
      AgreeSendAsGiven(view, AdaptInputs(table).table, from, to);
  if (outcome.ok()) outcome->note = NoteOf(table[from]);
  return outcome;
}

}  // namespace muster::collectives
