#include "client/cli/files/joint_output.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "client/cli/npy/npy.h"
#include "client/cli/npy/output_file.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"
#include "proto/shm/unique_fd.h"

namespace muster::cli {
namespace {

// How a step went on one replica.
struct StepReport {
  int rank = 0;
  std::string path;
  // Empty if it succeeded.
  std::string problem;
};
using StepReports = std::vector<StepReport>;

// The replicas that write, as a group, and their ranks in the whole one.
struct Writers {
  Group& group;
  const std::vector<int>& ranks;
};

// Returns every writer's report, starting with this one's. It fails only if
// the group breaks.
absl::StatusOr<StepReports> ExchangeReports(const Writers& writers,
                                            const char* step,
                                            const std::string& path,
                                            const absl::Status& own) {
  const std::string text = path + '\0' + std::string(own.message());
  const std::vector<uint8_t> bytes(text.begin(), text.end());
  std::vector<int64_t> sizes;
  MUSTER_ASSIGN_OR_RETURN(
      const Tensor all,
      writers.group.AllGather(TensorView(bytes),
                              {.name = step, .sizes = &sizes}, CallSite()));

  StepReports reports;
  const char* next = reinterpret_cast<const char*>(all.data());
  for (const int64_t size : sizes) {
    const std::pair<std::string, std::string> parts =
        absl::StrSplit(absl::string_view(next, size), absl::MaxSplits('\0', 1));
    reports.push_back(
        {writers.ranks[reports.size()], parts.first, parts.second});
    next += size;
  }
  std::rotate(reports.begin(), reports.begin() + writers.group.rank(),
              reports.end());
  return reports;
}

// Every replica says its own part first, so that nothing goes unsaid.
constexpr size_t kMostItems = 16;

absl::Status FirstProblems(const absl::StatusOr<StepReports>& reports) {
  if (!reports.ok()) return reports.status();
  std::vector<std::string> lines;
  for (const StepReport& report : *reports) {
    if (report.problem.empty()) continue;
    lines.push_back(absl::StrCat("Rank ", report.rank, ": ", report.problem));
  }
  if (lines.empty()) return absl::OkStatus();
  return absl::AbortedError(collectives::JoinFirstFew(lines, kMostItems, "\n"));
}

std::string ListOutputs(const StepReports& reports, bool changed) {
  std::vector<std::string> paths;
  for (const StepReport& report : reports) {
    if (report.problem.empty() != changed) continue;
    paths.push_back(absl::StrCat(report.path, " (rank ", report.rank, ")"));
  }
  return paths.empty() ? "none" : collectives::JoinFirstFew(paths, kMostItems);
}

absl::Status WithLine(const absl::Status& error, absl::string_view line) {
  return {error.code(), absl::StrCat(error.message(), "\n", line)};
}

// For when the group breaks once the others may have begun to rename.
absl::Status InDoubt(const absl::Status& error, const std::string& path,
                     bool changed) {
  return WithLine(
      error, absl::StrCat(changed ? "Changed: " : "Unchanged: ", path,
                          ". The other ranks' outputs may have changed or not; "
                          "each rank that is alive says so for its own."));
}

// A pipe's reader may wait for its end before it reads another rank's output.
void EndInheritedOutput(int descriptor) {
  if (descriptor < 0 || descriptor == STDERR_FILENO) return;
  const proto::UniqueFd null(open("/dev/null", O_WRONLY | O_CLOEXEC));
  dup2(null.get(), descriptor);
}

void SayInterruptedInDoubt(int signal) {
  constexpr absl::string_view kText =
      "muster: Interrupted during the vote or after it. Any rank's output may "
      "have been replaced, so look before you try again.\n";
  [[maybe_unused]] const ssize_t written =
      write(STDERR_FILENO, kText.data(), kText.size());
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

// From the last vote on, a signal must not end the process without a word.
void SpeakAtSignals() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    if (std::signal(signal, SayInterruptedInDoubt) == SIG_IGN)
      std::signal(signal, SIG_IGN);
  }
}

absl::Status CommitJointly(const Writers& writers, client::OutputFile& file) {
  const absl::Status own = file.Commit();
  const absl::StatusOr<StepReports> reports =
      ExchangeReports(writers, "rename the output", file.path(), own);
  const absl::Status all = FirstProblems(reports);
  if (all.ok()) return absl::OkStatus();
  if (!reports.ok()) {
    return InDoubt(own.ok() ? all : WithLine(own, all.message()), file.path(),
                   own.ok());
  }
  return WithLine(
      all, absl::StrCat("Changed: ", ListOutputs(*reports, true),
                        ".\nUnchanged: ", ListOutputs(*reports, false), "."));
}

// The first vote may wait long for a slow disk. Until it is over the file has
// no name, so that a kill leaves nothing behind, and what is written directly
// is not touched. Those steps can fail too, and so there is a second vote.
absl::Status WriteWithVotes(const Writers& writers, const std::string& path,
                            const TensorView& tensor) {
  client::OutputFile file(path);
  absl::Status own = file.Prepare();
  if (own.ok() && !file.direct()) own = client::WriteNpy(file, tensor);
  absl::Status all =
      FirstProblems(ExchangeReports(writers, "write the output", path, own));
  if (!all.ok()) return WithLine(all, "No file has changed.");

  if (file.direct()) own = client::WriteNpy(file, tensor);
  if (own.ok()) own = file.Close();
  EndInheritedOutput(file.inherited());
  SpeakAtSignals();
  const absl::StatusOr<StepReports> reports =
      ExchangeReports(writers, "close the output", path, own);
  all = FirstProblems(reports);
  if (all.ok()) return CommitJointly(writers, file);
  return reports.ok() ? WithLine(all, "No file has been replaced.")
                      : InDoubt(all, path, file.direct());
}

}  // namespace

absl::Status WriteNpyJointly(Group& group, const std::vector<int>& writers,
                             const std::string& path,
                             const TensorView& tensor) {
  if (std::ssize(writers) == group.size())
    return WriteWithVotes({group, writers}, path, tensor);
  absl::StatusOr<Group> subgroup = group.Subgroup(writers, {}, CallSite());
  if (!subgroup.ok())
    return WithLine(subgroup.status(), "No file has changed.");
  return WriteWithVotes({*subgroup, writers}, path, tensor);
}

}  // namespace muster::cli
