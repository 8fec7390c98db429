#include "cluster/resolver/resolver.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/spec/device.h"

namespace muster::cluster {

Resolver::Resolver(ClusterSpec spec, uint64_t incarnation, Outbox& outbox)
    : spec_(std::move(spec)),
      incarnation_(incarnation),
      outbox_(outbox),
      clock_(HeartbeatInterval(spec_)),
      workers_(spec_.workers.size()) {
  UpdateJoinStatus();
}

void Resolver::OnReport(int worker, Report report, absl::Time now) {
  Worker& entry = workers_[worker];
  entry.heard = clock_.awake();
  if (entry.connected && entry.replicas == report.replicas) return;
  if (!entry.connected) {
    if (report.view && (!newest_ || report.view->epoch > newest_->epoch)) {
      Adopt(report.view);
    } else if (newest_ && newest_->Supersedes(report.view.get())) {
      outbox_.SendView(worker, newest_);
    }
  }
  entry.connected = true;
  entry.devices = report.devices;
  entry.replicas = std::move(report.replicas);
  Decide(now);
  outbox_.SendJoinStatus(worker, join_status_);
}

void Resolver::OnDisconnect(int worker, absl::Time now) {
  workers_[worker].connected = false;
  workers_[worker].replicas.clear();
  Decide(now);
}

void Resolver::Tick(absl::Time now) {
  clock_.Advance(now);
  const auto count = static_cast<int>(workers_.size());
  for (int worker = 0; worker < count; ++worker) {
    if (connected(worker) &&
        clock_.awake() - workers_[worker].heard > spec_.heartbeat_timeout) {
      outbox_.Disconnect(worker);
      OnDisconnect(worker, now);
    }
  }
  if (quorum_since_ && now - *quorum_since_ >= kReformGrace) Decide(now);
  if (now < next_announcement_) return;
  next_announcement_ = now + HeartbeatInterval(spec_);
  for (int worker = 0; worker < count; ++worker) {
    if (connected(worker)) outbox_.SendJoinStatus(worker, join_status_);
  }
}

bool Resolver::IsMember(const Report::Replica& replica) const {
  const Member& member = replica.member;
  const int rank = newest_ ? newest_->RankAt(member.worker, member.device) : -1;
  return rank >= 0 && newest_->members[rank].SameReplicaAs(member);
}

bool Resolver::IsWaiting(const Report::Replica& replica) const {
  // The newest view may have answered the request while the report was on its
  // way.
  const Member& member = replica.member;
  return replica.waiting &&
         !(IsMember(replica) &&
           newest_->members[newest_->RankAt(member.worker, member.device)]
                   .ticket == member.ticket);
}

// An earlier resolver may have granted an epoch after the newest that this one
// has heard of. If so, a worker of that newest epoch knows, or it cannot run.
bool Resolver::MustHearFrom(int worker) const {
  if (caught_up_ || workers_[worker].devices.size() > 0) return false;
  return !newest_ ||
         std::any_of(newest_->members.begin(), newest_->members.end(),
                     [&](const Member& m) { return m.worker == worker; });
}

void Resolver::Adopt(std::shared_ptr<const View> view) {
  newest_ = std::move(view);
  quorum_since_.reset();
  pending_groups_ = {};
  for (int worker = 0; worker < static_cast<int>(workers_.size()); ++worker) {
    if (connected(worker)) outbox_.SendView(worker, newest_);
  }
}

void Resolver::Decide(absl::Time now) {
  Candidates waiting;
  size_t live = 0;
  bool everyone = true;
  bool heard_enough = true;
  for (int worker = 0; worker < static_cast<int>(workers_.size()); ++worker) {
    const Worker& entry = workers_[worker];
    heard_enough = heard_enough && !MustHearFrom(worker);
    everyone &= entry.connected &&
                std::cmp_equal(entry.replicas.size(), entry.devices.size());
    live += entry.replicas.size();
    for (const Report::Replica& replica : entry.replicas) {
      if (IsWaiting(replica)) waiting.push_back(&replica);
    }
  }
  caught_up_ = heard_enough;
  const bool all_live_wait = waiting.size() == live;
  const auto demands_more = [live](const Report::Replica* replica) {
    return std::cmp_greater(replica->min_size, live);
  };

  if (everyone && all_live_wait &&
      std::none_of(waiting.begin(), waiting.end(), demands_more)) {
    Grant(waiting);
  } else if (const std::optional<Candidates> quorum = FindQuorum(waiting)) {
    if (!quorum_since_) quorum_since_ = now;
    if (all_live_wait || now - *quorum_since_ >= kReformGrace) Grant(*quorum);
  } else {
    quorum_since_.reset();
  }
  UpdateJoinStatus();
}

// The waiting replicas that may form an epoch without all configured ones.
// Every member of the newest view among them must be content with the size. One
// from outside that is not waits on, and holds up nobody.
std::optional<Resolver::Candidates> Resolver::FindQuorum(
    Candidates waiting) const {
  if (!caught_up_) return std::nullopt;
  for (;;) {
    const auto discontent = std::find_if(
        waiting.begin(), waiting.end(), [&](const Report::Replica* replica) {
          return replica->min_size == 0 ||
                 std::cmp_greater(replica->min_size, waiting.size());
        });
    if (discontent == waiting.end()) break;
    if (IsMember(**discontent)) return std::nullopt;
    waiting.erase(discontent);
  }
  const bool has_member = std::any_of(
      waiting.begin(), waiting.end(),
      [this](const Report::Replica* replica) { return IsMember(*replica); });
  if (!has_member) return std::nullopt;
  return waiting;
}

void Resolver::Grant(const Candidates& members) {
  auto view = std::make_shared<View>();
  view->epoch = newest_ ? newest_->epoch + 1 : 1;
  // An odd multiplier maps different incarnations far apart.
  view->group_key = incarnation_ * 0x9e3779b97f4a7c15U + view->epoch;
  view->tuning = spec_.tuning;
  // A latecomer may have seen a step commit that the group has since decided
  // against, so only those from the latest epoch have a say.
  std::pair<int64_t, int64_t> latest;
  for (const Report::Replica* replica : members) {
    view->members.push_back(replica->member);
    latest = std::max(latest, {replica->epoch, replica->committed});
  }
  view->committed = latest.second;
  Adopt(std::move(view));
}

std::vector<PendingGroups::Requester> Resolver::Requesters() const {
  std::vector<PendingGroups::Requester> requesters;
  for (const Worker& entry : workers_) {
    for (const Report::Replica& replica : entry.replicas) {
      if (replica.join_requests.empty() || !IsMember(replica) ||
          replica.epoch != newest_->epoch) {
        continue;
      }
      const int rank =
          newest_->RankAt(replica.member.worker, replica.member.device);
      for (const JoinRequest& join_request : replica.join_requests)
        requesters.push_back({rank, join_request});
    }
  }
  return requesters;
}

void Resolver::UpdateJoinStatus() {
  constexpr int kMostLines = 8;
  JoinStatus join_status{.pending_groups =
                             pending_groups_.Update(Requesters())};
  if (!join_status.pending_groups.empty())
    join_status.group_key = newest_->group_key;
  int lines = 0;
  const auto say = [&](const auto& make_line) {
    if (++lines <= kMostLines) {
      absl::StrAppend(&join_status.missing, "\n  ", make_line());
    }
  };
  int place = 0;
  for (int worker = 0; worker < static_cast<int>(workers_.size()); ++worker) {
    const Worker& entry = workers_[worker];
    const WorkerSpec& spec = spec_.workers[worker];
    join_status.devices.push_back(entry.devices.size());
    if (!entry.connected) {
      say([&] {
        return absl::StrCat(spec.task.ToString(), " (", spec.address.ToString(),
                            ") is not in touch with the resolver");
      });
    }
    auto replica = entry.replicas.begin();
    const Devices& devices =
        entry.devices.size() > 0 ? entry.devices : spec_.devices;
    for (int device = 0; device < devices.size(); ++device, ++place) {
      const Report::Replica* attached =
          replica != entry.replicas.end() && replica->member.device == device
              ? &*replica++
              : nullptr;
      if (attached != nullptr && IsWaiting(*attached)) {
        if (!IsMember(*attached)) ++join_status.joiners;
        continue;
      }
      const int rank = newest_ ? newest_->RankAt(worker, device) : place;
      if (rank >= 0) join_status.missing_ranks.push_back(rank);
      if (!entry.connected) continue;
      say([&] {
        return attached != nullptr
                   ? absl::StrCat(Describe(attached->member, spec_),
                                  " has not called reform")
                   : absl::StrCat(ShortDeviceName(spec.task, device,
                                                  devices.GpuAt(device)),
                                  " has no replica");
      });
    }
  }
  if (lines > kMostLines) {
    absl::StrAppend(&join_status.missing, "\n  and ", lines - kMostLines,
                    " more");
  }
  if (join_status == join_status_) return;
  join_status_ = std::move(join_status);
  // At the next tick, so that many changes at once cost each worker one
  // message.
  next_announcement_ = absl::InfinitePast();
}

}  // namespace muster::cluster
