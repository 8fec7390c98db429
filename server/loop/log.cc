#include "server/loop/log.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"
#include "cluster/host/stderr_writer.h"
#include "collectives/base/text.h"

namespace muster::server {
namespace {

struct Settings {
  std::string task;
  bool quiet = false;
};

Settings& GetSettings() {
  static Settings settings;
  return settings;
}

}  // namespace

void ConfigureLog(std::string task, bool quiet) {
  GetSettings() = {std::move(task), quiet};
}

void LogInfo(absl::string_view message) {
  if (!GetSettings().quiet) LogError(message);
}

void LogError(absl::string_view message) {
  const std::string line =
      absl::StrCat(absl::FormatTime("%Y-%m-%d %H:%M:%E3S", absl::Now(),
                                    absl::LocalTimeZone()),
                   " musterd ", GetSettings().task, ": ",
                   collectives::PrintableLines(message), "\n");
  cluster::WriteToStderr(line);
}

}  // namespace muster::server
