#include "collectives/base/cpu_quota.h"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <utility>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace muster::collectives {
namespace {

constexpr double kLeastCoresToSpin = 2;
// The kernel's usual period for a quota.
constexpr absl::Duration kQuotaPeriod = absl::Milliseconds(100);
constexpr absl::Duration kShortestQuotaPause = absl::Seconds(1);
constexpr absl::Duration kLongestQuotaPause = absl::Minutes(1);

}  // namespace

CpuQuota::CpuQuota(const std::string& root) {
  std::ifstream cgroups(root + "/proc/self/cgroup");
  // A line is "0::PATH" in version 2, and "4:cpu,cpuacct:PATH" in version 1.
  for (std::string line; std::getline(cgroups, line);) {
    const std::vector<std::string> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    std::string folder = root + "/sys/fs/cgroup";
    if (absl::StrContains(absl::StrCat(",", fields[1], ","), ",cpu,")) {
      folder += "/cpu";
    } else if (!fields[1].empty()) {
      continue;
    }
    // A container may have its own cgroup at the top, and none of the folders
    // that the path names.
    Add(folder);
    for (const absl::string_view name :
         absl::StrSplit(fields[2], '/', absl::SkipEmpty())) {
      absl::StrAppend(&folder, "/", name);
      Add(folder);
    }
  }
  if (cores_ < kLeastCoresToSpin) {
    paused_until_ = absl::InfiniteFuture();
  } else if (!statistics_.empty()) {
    throttled_periods_ = CountThrottledPeriods();
    next_look_ = absl::InfinitePast();
  }
}

// No quota is "max" in version 2, and -1 in version 1.
void CpuQuota::Add(const std::string& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return;
  cores_ = std::min(cores_, quota / period);
  statistics_.push_back(folder + "/cpu.stat");
}

// The pause grows for as long as the quota runs out soon after each.
void CpuQuota::Look(absl::Time now) {
  next_look_ = now + kQuotaPeriod;
  const int64_t before =
      std::exchange(throttled_periods_, CountThrottledPeriods());
  if (throttled_periods_ <= before || now < paused_until_) return;
  pause_ = now - paused_until_ > pause_
               ? kShortestQuotaPause
               : std::min(4 * pause_, kLongestQuotaPause);
  paused_until_ = now + pause_;
}

int64_t CpuQuota::CountThrottledPeriods() const {
  int64_t total = 0;
  for (const std::string& path : statistics_) {
    std::ifstream file(path);
    std::string name;
    for (int64_t value = 0; file >> name >> value;) {
      if (name == "nr_throttled") total += value;
    }
  }
  return total;
}

int UsableCores() {
  static const double quota = CpuQuota().cores();
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) != 0) return 1;
  return static_cast<int>(std::clamp<double>(quota, 1, CPU_COUNT(&cores)));
}

}  // namespace muster::collectives
