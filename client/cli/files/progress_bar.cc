#include "client/cli/files/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "client/cli/base/console.h"
#include "cluster/spec/environment.h"

namespace muster::cli {
namespace {

constexpr absl::Duration kQuietPeriod = absl::Milliseconds(500);
constexpr absl::Duration kRedrawPeriod = absl::Milliseconds(100);
constexpr int kWidth = 30;

bool IsWatched() {
  const std::string setting = cluster::GetVariable("MUSTER_PROGRESS");
  return setting.empty() ? isatty(STDERR_FILENO) == 1 : setting == "1";
}

void Draw(absl::string_view title, double share, absl::Duration elapsed) {
  share = std::clamp(share, 0.0, 1.0);
  const std::string bar(static_cast<size_t>(share * kWidth), '#');
  WriteAll(STDERR_FILENO,
           absl::StrFormat("\r%s [%-*s] %3d%% %.1f s", title, kWidth, bar,
                           static_cast<int>(share * 100),
                           absl::ToDoubleSeconds(elapsed)));
}

}  // namespace

void AwaitWithProgress(const AnyFuture& call, absl::string_view title) {
  const absl::Time start = absl::Now();
  if (!IsWatched() || call.WaitFor(kQuietPeriod)) {
    call.Wait().IgnoreError();
    return;
  }
  do {
    Draw(title, call.progress(), absl::Now() - start);
  } while (!call.WaitFor(kRedrawPeriod));
  if (call.Wait().ok()) Draw(title, 1, absl::Now() - start);
  WriteAll(STDERR_FILENO, "\n");
}

}  // namespace muster::cli
