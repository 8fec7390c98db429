#include "cluster/resolver/view.h"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/spec/device.h"
#include "collectives/base/errors.h"
#include "collectives/base/stable_hash.h"
#include "collectives/base/status_macros.h"
#include "collectives/base/text.h"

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

absl::Status ValidateName(absl::string_view kind, absl::string_view name) {
  const std::string shown = collectives::Printable(name, kMaxJobNameBytes);
  if (shown == name) return absl::OkStatus();
  return collectives::Invalid(
      "A ", kind, "'s name must be printable text of at most ",
      kMaxJobNameBytes, " bytes, and \"", shown, "\" is not.");
}

uint64_t JobIdOf(absl::string_view job) {
  return job.empty() ? 0 : collectives::StableHash(job) | uint64_t{1} << 63;
}

std::string NameOf(const Member& member, const ClusterSpec& spec) {
  if (!member.name.empty()) return member.name;
  return absl::StrCat(spec.workers[member.worker].task.ToString(), "/",
                      member.incarnation);
}

std::string Describe(const Member& member, const ClusterSpec& spec) {
  std::string text = ShortDeviceName(
      spec.workers[member.worker].task, member.device,
      member.gpu ? std::optional(member.gpu->index) : std::nullopt);
  if (!member.host.empty()) absl::StrAppend(&text, ", ", member.host);
  if (member.pid != 0) absl::StrAppend(&text, ", pid ", member.pid);
  return member.name.empty() ? text
                             : absl::StrCat("\"", member.name, "\", ", text);
}

int View::RankAt(int worker, int device) const {
  const auto found =
      std::ranges::find(members, std::pair(worker, device), PlaceOf);
  return found == members.end() ? -1
                                : static_cast<int>(found - members.begin());
}

bool View::Supersedes(const View* other) const {
  if (other == nullptr || run != other->run)
    return other == nullptr || run > other->run;
  return epoch > other->epoch ||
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

absl::Status Validate(const Terms& terms) {
  using collectives::Invalid;
  for (const auto& [name, value] :
       {std::pair("size", terms.size), {"min_size", terms.min_size}}) {
    if (value < 0 || value > kMaxJobSize)
      return Invalid("A job's ", name, " must be from 1 to ", kMaxJobSize,
                     ", not ", value, ".");
  }
  const int most = terms.size > 0 ? terms.size : kMaxJobSize;
  if (terms.min_size > most)
    return Invalid("min_size is ", terms.min_size, ", but size is only ", most,
                   ".");
  if (terms.rank && (*terms.rank < 0 || *terms.rank >= most))
    return Invalid("The rank must be from 0 to ", most - 1, ", not ",
                   *terms.rank, ".");
  return absl::OkStatus();
}

absl::Status Validate(const View& view, const ClusterSpec& spec) {
  bool sound = !view.members.empty() && view.epoch > 0 && IsCount(view.epoch) &&
               IsCount(view.committed) && view.tuning.segment_bytes > 0 &&
               view.tuning.segment_bytes <= Tuning::kMaxBytes &&
               view.tuning.inline_bytes >= 0 &&
               view.tuning.inline_bytes <= Tuning::kMaxBytes &&
               view.tuning.fan_out >= 2 && view.tuning.fan_out <= kMaxWorkers &&
               view.job.empty() == (view.run == 0) &&
               Validate(Terms{view.size, view.min_size}).ok();
  std::set<std::pair<int, int>> places;
  for (const Member& member : view.members) {
    sound &= places.insert(PlaceOf(member)).second && member.worker >= 0 &&
             member.device >= 0 && member.device < kMaxDevicesPerWorker &&
             std::cmp_less(member.worker, spec.workers.size());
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
             IsCount(replica.committed) && Validate(replica.terms).ok() &&
             replica.join_requests.size() <= kMaxJoinRequests;
    previous = replica.member.device;
  }
  sound &= report.known_devices.size() <= spec.workers.size();
  for (const int count : report.known_devices)
    sound &= count >= 0 && count <= kMaxDevicesPerWorker;
  for (const auto& view : report.views) sound &= Validate(*view, spec).ok();
  return sound ? absl::OkStatus()
               : absl::InvalidArgumentError("a malformed report");
}

}  // namespace muster::cluster
