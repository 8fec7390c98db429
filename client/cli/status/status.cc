// `muster status`: prints what the daemons say, once or every second.

#include <unistd.h>

#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cli/base/commands.h"
#include "client/cli/base/console.h"
#include "client/cli/status/status_client.h"
#include "client/cli/status/status_report.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kWatchPeriod = absl::Seconds(1);

std::vector<ClusterState> Ask(StatusClient& status_client,
                              const StatusFlags& flags) {
  v1::StatusRequest request;
  request.set_stacks(flags.stacks);
  return status_client.Ask(request, absl::Seconds(flags.stacks ? 2 : 1));
}

int ShowOnce(StatusClient& status_client, const StatusFlags& flags) {
  const std::vector<ClusterState> clusters = Ask(status_client, flags);
  if (clusters.empty()) return Fail(absl::NotFoundError(kNoDaemons));
  const absl::Status printed = Print(flags.json ? FormatStatusJson(clusters)
                                                : FormatStatusText(clusters));
  if (!printed.ok()) return Fail(printed);
  return status_client.answered() ? 0 : kFailure;
}

int Watch(StatusClient& status_client, const StatusFlags& flags) {
  const bool redraw = isatty(STDOUT_FILENO) == 1;
  while (true) {
    const absl::Time start = absl::Now();
    const std::vector<ClusterState> clusters = Ask(status_client, flags);
    const absl::Status printed = Print(
        flags.json
            ? FormatStatusJson(clusters)
            : absl::StrCat(
                  redraw ? "\x1b[H\x1b[J" : "",
                  absl::FormatTime("%F %T\n", start, absl::LocalTimeZone()),
                  clusters.empty() ? kNoDaemons : FormatStatusText(clusters),
                  "\n"));
    if (!printed.ok()) return Fail(printed);
    absl::SleepFor(start + kWatchPeriod - absl::Now());
  }
}

}  // namespace

int ShowStatus(const StatusFlags& flags) {
  absl::StatusOr<StatusClient> status_client = StatusClient::Create(flags);
  if (!status_client.ok()) {
    return Fail(status_client.status(),
                flags.address.empty() ? kFailure : kBadUsage);
  }
  return flags.watch ? Watch(*status_client, flags)
                     : ShowOnce(*status_client, flags);
}

}  // namespace muster::cli
