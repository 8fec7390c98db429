#include "cluster/resolver/view.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/spec/device.h"
#include "collectives/base/status_macros.h"

namespace muster::cluster {
namespace {

// Counters stay far enough below overflow to be counted on for ever.
bool IsCount(int64_t value) {
  return value >= 0 && value < std::numeric_limits<int64_t>::max() / 2;
}

std::pair<int, int> PlaceOf(const Member& member) {
  return {member.worker, member.device};
}

}  // namespace

std::string Describe(const Member& member, const ClusterSpec& spec) {
  std::string text = ShortDeviceName(
      spec.workers[member.worker].task, member.device,
      member.gpu ? std::optional(member.gpu->index) : std::nullopt);
  if (!member.host.empty()) absl::StrAppend(&text, ", ", member.host);
  if (member.pid != 0) absl::StrAppend(&text, ", pid ", member.pid);
  return text;
}

int View::RankAt(int worker, int device) const {
  const std::pair place(worker, device);
  const auto found = std::partition_point(
      members.begin(), members.end(),
      [&](const Member& member) { return PlaceOf(member) < place; });
  if (found == members.end() || PlaceOf(*found) != place) return -1;
  return static_cast<int>(found - members.begin());
}

bool View::Supersedes(const View* other) const {
  return other == nullptr || epoch > other->epoch ||
         (epoch == other->epoch && group_key != other->group_key);
}

bool PendingGroup::conflicts() const {
  return std::adjacent_find(sizes.begin(), sizes.end(), std::not_equal_to()) !=
         sizes.end();
}

bool PendingGroup::complete() const {
  return !sizes.empty() && !conflicts() &&
         std::cmp_equal(ranks.size(), sizes[0]);
}

absl::Status Validate(const View& view, const ClusterSpec& spec) {
  bool sound = !view.members.empty() && view.epoch > 0 && IsCount(view.epoch) &&
               IsCount(view.committed) && view.tuning.segment_bytes > 0 &&
               view.tuning.segment_bytes <= Tuning::kMaxBytes &&
               view.tuning.inline_bytes >= 0 &&
               view.tuning.inline_bytes <= Tuning::kMaxBytes;
  std::pair previous(0, -1);
  for (const Member& member : view.members) {
    sound &= PlaceOf(member) > previous && member.device >= 0 &&
             member.device < kMaxDevicesPerWorker &&
             std::cmp_less(member.worker, spec.workers.size());
    previous = PlaceOf(member);
  }
  return sound ? absl::OkStatus()
               : absl::InvalidArgumentError("a malformed view");
}

absl::Status Validate(const Report& report, int worker,
                      const ClusterSpec& spec) {
  MUSTER_RETURN_IF_ERROR(report.devices.Validate());
  bool sound = true;
  int previous = -1;
  for (const Report::Replica& replica : report.replicas) {
    sound &= replica.member.worker == worker &&
             replica.member.device > previous &&
             replica.member.device < report.devices.size() &&
             replica.min_size >= 0 && IsCount(replica.epoch) &&
             IsCount(replica.committed) &&
             replica.join_requests.size() <= kMaxJoinRequests;
    previous = replica.member.device;
  }
  if (!sound) return absl::InvalidArgumentError("a malformed report");
  return report.view ? Validate(*report.view, spec) : absl::OkStatus();
}

}  // namespace muster::cluster
