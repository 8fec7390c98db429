#include "server/worker/device_contest.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "cluster/spec/device.h"
#include "collectives/base/text.h"

namespace muster::server {
namespace {

constexpr absl::Duration kTimeToSeeDeath = absl::Milliseconds(500);
constexpr absl::Duration kTimeToAskAgain = absl::Seconds(1);

}  // namespace

absl::Status DeviceContest::TakeVerdict(const AttachRequest& request,
                                        absl::Time now) {
  const bool has_lost = !since_ && now < verdict_ends_ && request.pid != 0 &&
                        claimants_.erase({request.host, request.pid}) > 0;
  return has_lost ? verdict_ : absl::OkStatus();
}

bool DeviceContest::Claim(const AttachRequest& request,
                          const std::vector<int>& held, absl::Time now) {
  const auto is_running = [](const std::optional<Replica>& replica) {
    return replica && replica->state.job.empty() && replica->has_joined();
  };
  const auto is_named = [this](int device) {
    return !devices_[device]->state.job.empty();
  };
  const auto rival = std::ranges::find_if(held, [&](int device) {
    const AttachRequest& holder = devices_[device]->request;
    return request.pid == 0 || holder.pid != request.pid ||
           holder.host != request.host;
  });
  if (!request.job.empty() || rival == held.end() ||
      std::ranges::any_of(held, is_named) ||
      std::ranges::any_of(devices_, is_running)) {
    return false;
  }
  if (!since_) {
    since_ = now;
    claimants_.clear();
    const cluster::Member& holder = devices_[*rival]->state.member;
    cluster::Member claimant = holder;
    claimant.host =
        collectives::Printable(request.host, collectives::kMaxNameBytes);
    claimant.pid = request.pid;
    claimant.name = request.name;
    verdict_ = absl::AlreadyExistsError(absl::StrCat(
        "Two processes claim one device of a group that is forming, so they "
        "may be of different runs:\n  ",
        Describe(holder, self_.spec), "\n  ", Describe(claimant, self_.spec),
        "\n  End any process that is left from an earlier run. To share "
        "daemons, give each run a name of its own in MUSTER_JOB."));
  }
  claimants_.emplace(request.host, request.pid);
  for (const int device : held) devices_[device]->contested = true;
  return true;
}

void DeviceContest::OnLeaving(int device) {
  if (!devices_[device]->contested) return;
  since_.reset();
  verdict_ends_ = absl::InfinitePast();
  for (int other = 0; other < devices_.size(); ++other) {
    if (devices_[other]) devices_[other]->contested = false;
  }
}

absl::Status DeviceContest::Decide(absl::Time now) {
  if (!since_ || now - *since_ < kTimeToSeeDeath) return absl::OkStatus();
  since_.reset();
  verdict_ends_ = now + kTimeToAskAgain;
  return verdict_;
}

}  // namespace muster::server
