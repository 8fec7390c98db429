// `muster trace`: asks the daemons for their recent calls, and writes them.

#include <unistd.h>

#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "client/cli/npy/output_file.h"
#include "client/cli/status/status_client.h"
#include "client/cli/status/trace_events.h"

namespace muster::cli {
namespace {

// An answer is some hundred kilobytes, and all workers send theirs at once.
constexpr absl::Duration kTraceTimeout = absl::Seconds(5);

void SayWhoIsLeftOut(const std::vector<ClusterState>& clusters) {
  for (const ClusterState& cluster : clusters) {
    for (const Answer& daemon : cluster.daemons) {
      if (daemon.status.ok() || daemon.status.status() == NotAsked() ||
          daemon.task == kResolverTask) {
        continue;
      }
      Say(absl::StrCat(daemon.task.empty() ? "The daemon" : daemon.task, " at ",
                       daemon.address, " is not answering: ",
                       daemon.status.status().message()));
    }
  }
}

absl::Status WriteText(const std::string& path, absl::string_view text) {
  absl::Span<const std::byte> rest(
      reinterpret_cast<const std::byte*>(text.data()), text.size());
  return client::WriteWholeFile(path, [&] { return std::exchange(rest, {}); });
}

}  // namespace

int Trace(const TraceFlags& flags) {
  if (!flags.output.empty()) {
    const absl::Status writable = client::CheckWritable(flags.output);
    if (!writable.ok()) return Fail(writable);
  } else if (isatty(STDOUT_FILENO) == 1) {
    Say("A trace is too long for a terminal. Name a file with -o FILE.");
    return kBadUsage;
  }
  absl::StatusOr<StatusClient> status_client =
      StatusClient::Create(flags.daemons);
  if (!status_client.ok()) {
    return Fail(status_client.status(),
                flags.daemons.address.empty() ? kFailure : kBadUsage);
  }
  v1::StatusRequest request;
  request.set_all_recent_calls(true);
  const std::vector<ClusterState> clusters =
      status_client->Ask(request, kTraceTimeout);
  if (clusters.empty()) return Fail(absl::NotFoundError(kNoDaemons));
  SayWhoIsLeftOut(clusters);
  if (!status_client->answered()) return kFailure;

  const std::string trace = FormatTraceEvents(clusters);
  const absl::Status written =
      flags.output.empty() ? Print(trace) : WriteText(flags.output, trace);
  return written.ok() ? 0 : Fail(written);
}

}  // namespace muster::cli
