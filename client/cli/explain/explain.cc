// `muster explain`: what went wrong in a job, from the dumps that its workers
// have left.

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "client/cli/explain/dumps.h"
#include "client/cli/explain/summary.h"
#include "client/cli/status/stack_report.h"
#include "client/cli/status/status_report.h"
#include "collectives/base/text.h"

namespace muster::cli {
namespace {

using collectives::PrintableLines;

constexpr size_t kLastCalls = 4;
constexpr size_t kMostListed = 8;

std::string FormatUtc(absl::Time time) {
  return absl::FormatTime("%Y-%m-%d %H:%M:%S UTC", time, absl::UTCTimeZone());
}

std::string OneLine(absl::string_view text) {
  return collectives::Printable(text, std::string::npos);
}

// The workers are as `muster status` would have had them.
ClusterState StateAt(const Failure& failure) {
  std::vector<Answer> answers;
  answers.reserve(failure.dumps.size());
  for (const v1::Dump& dump : failure.dumps)
    answers.push_back({.task = dump.status().task(), .status = dump.status()});
  return MergeAnswers(answers).front();
}

std::vector<std::string> WorkersWithoutDump(const ClusterState& state) {
  std::vector<std::string> tasks;
  for (const Answer& daemon : state.daemons) {
    if (!daemon.status.ok() && daemon.task != kResolverTask)
      tasks.push_back(OneLine(daemon.task));
  }
  return tasks;
}

// By the world's rank, oldest first.
std::map<int, std::vector<std::string>> LastCalls(const Failure& failure) {
  std::map<int, std::vector<std::string>> calls;
  for (const v1::Dump& dump : failure.dumps) {
    const v1::GroupStatus& world = dump.status().groups(0);
    for (const v1::RecentCall& call : dump.status().recent_calls()) {
      if (call.epoch() != world.epoch()) continue;
      std::vector<std::string>& own = calls[call.world_rank()];
      if (own.size() == kLastCalls) own.erase(own.begin());
      own.push_back(OneLine(absl::StrCat(
          call.title(),
          call.group_key() == world.key()
              ? ""
              : " of group \"" + call.group() + "\"",
          AtSite(call.site()), call.code() == 0 ? "" : ", which failed")));
    }
  }
  return calls;
}

std::string FormatLastCalls(const Failure& failure) {
  std::map<std::vector<std::string>, std::vector<int>> alike;
  for (const auto& [rank, calls] : LastCalls(failure))
    alike[calls].push_back(rank);
  std::map<std::vector<int>, std::string> sorted;
  for (const auto& [calls, ranks] : alike)
    sorted[ranks] = absl::StrJoin(calls, "\n      ");
  std::vector<std::string> paragraphs;
  paragraphs.reserve(sorted.size());
  for (const auto& [ranks, calls] : sorted)
    paragraphs.push_back(
        absl::StrCat(collectives::FormatRanks(ranks), ":\n      ", calls));
  if (paragraphs.empty()) return "";
  return absl::StrCat(
      "  The last calls that had ended:\n    ",
      collectives::JoinFirstFew(paragraphs, kMostListed, "\n    "), "\n");
}

std::string FormatExplanation(const std::vector<Failure>& failures) {
  const Failure& failure = failures.front();
  const v1::Dump& first = failure.dumps.front();
  const ClusterState state = StateAt(failure);
  const std::string& job = first.status().groups(0).job();
  std::string text =
      absl::StrCat(Summarize(failure), "\n\n",
                   PrintableLines(first.error().message()), "\n");
  if (first.has_earlier_error()) {
    absl::StrAppend(&text, "Before that: ",
                    PrintableLines(first.earlier_error().message()), "\n");
  }
  absl::StrAppend(&text, "\nCluster \"", OneLine(state.name), "\"",
                  job.empty() ? "" : ", job \"" + OneLine(job) + "\"", ", at ",
                  FormatUtc(failure.time), "\n");
  if (const auto missing = WorkersWithoutDump(state); !missing.empty()) {
    absl::StrAppend(&text, "  No dump from ",
                    collectives::JoinFirstFew(missing, kMostListed), ".\n");
  }
  absl::StrAppend(&text, FormatStacks(state), FormatLastCalls(failure));
  std::vector<std::string> older;
  for (size_t i = 1; i < failures.size(); ++i) {
    older.push_back(absl::StrCat(FormatUtc(failures[i].time), ": ",
                                 Summarize(failures[i])));
  }
  if (older.empty()) return text;
  return absl::StrCat(text, "\nOlder dumps:\n  ",
                      collectives::JoinFirstFew(older, kMostListed, "\n  "),
                      "\n");
}

std::string FormatExplanationJson(const Failure& failure) {
  using Json = nlohmann::ordered_json;
  const v1::Error& error = failure.dumps.front().error();
  const ClusterState state = StateAt(failure);
  Json report = {
      {"summary", Summarize(failure)},
      {"time", absl::FormatTime(failure.time, absl::UTCTimeZone())},
      {"error",
       {{"code",
         absl::StatusCodeToString(static_cast<absl::StatusCode>(error.code()))},
        {"message", PrintableLines(error.message())},
        {"ranks",
         std::vector<int>(error.ranks().begin(), error.ranks().end())}}},
      {"no_dump_from", WorkersWithoutDump(state)}};
  report.update(Json::parse(FormatStatusJson({state})));
  return report.dump() + "\n";
}

}  // namespace

int Explain(const ExplainFlags& flags) {
  const absl::StatusOr<DumpFolder> folder = ReadDumps(flags.dir);
  if (!folder.ok()) return Fail(folder.status());
  for (const std::string& problem : folder->problems) Say(problem);
  if (folder->failures.empty()) {
    return Fail(absl::NotFoundError(absl::StrCat(
        "There is no dump in ", flags.dir,
        ". A worker writes one when a call fails, if its daemon was started "
        "with MUSTER_DUMP_DIR.")));
  }
  const absl::Status printed =
      Print(flags.json ? FormatExplanationJson(folder->failures.front())
                       : FormatExplanation(folder->failures));
  return printed.ok() ? 0 : Fail(printed);
}

}  // namespace muster::cli
