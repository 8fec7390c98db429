#include "server/worker/membership.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/errors.h"
#include "collectives/base/text.h"

namespace muster::server {

using collectives::FormatSeconds;

namespace {

constexpr absl::Duration kMoment = absl::Seconds(1);

// Whether `later` lacks all whom `earlier` did, and more.
bool IsWorse(const cluster::JoinStatus& later,
             const cluster::JoinStatus& earlier) {
  const std::vector<int>& more = later.missing_ranks;
  const std::vector<int>& fewer = earlier.missing_ranks;
  return !fewer.empty() && fewer.size() < more.size() &&
         std::includes(more.begin(), more.end(), fewer.begin(), fewer.end());
}

}  // namespace

void Membership::Add(int device, absl::Time now) {
  devices_.insert(device);
  Replica& replica = *table_[device];
  // It joins an epoch of any size, but only members can start one without all.
  Ask(replica,
      {std::max(replica.state.terms.min_size, 1), replica.request.timeout},
      now);
}

void Membership::Reform(int device, const ReformRequest& request,
                        int64_t committed, absl::Time now) {
  NoteCommitted(*table_[device], committed);
  Ask(*table_[device], request, now);
  resolver_.Report();
}

void Membership::Ask(Replica& replica, const ReformRequest& request,
                     absl::Time now) {
  ++replica.state.member.ticket;
  replica.state.waiting = true;
  replica.repeats = false;
  replica.state.min_size = request.min_size;
  replica.state.excluded = request.excluded;
  replica.asked = now;
  replica.timeout = request.timeout;
  replica.warning = collectives::WarningTimer(now);
}

void Membership::Repeat(int device, const ReformRequest& request,
                        absl::Time now) {
  Replica& replica = *table_[device];
  replica.repeats = true;
  replica.state.min_size = request.min_size;
  replica.asked = now;
  replica.timeout = request.timeout;
  resolver_.Report();
}

void Membership::Confirm(int device, int64_t inline_bytes) {
  Replica& replica = *table_[device];
  replica.repeats = false;
  replica.listener->OnJoined(JoinResult{*replica.rank, view_, inline_bytes});
}

void Membership::Reject(int device, const absl::Status& error) {
  Replica& replica = *table_[device];
  replica.state.waiting = replica.repeats = replica.contested = false;
  replica.listener->OnJoined(error);
}

void Membership::SetJoinRequests(
    int device, std::vector<cluster::JoinRequest> join_requests) {
  table_[device]->state.join_requests = std::move(join_requests);
  resolver_.Report();
}

void Membership::NoteCommitted(Replica& replica, int64_t committed) const {
  if (replica.rank.ok()) replica.state.committed = view_->committed + committed;
}

void Membership::Dismiss(const absl::Status& error, int64_t committed) {
  for (const int device : devices_) {
    Replica& replica = *table_[device];
    if (!replica.rank.ok()) continue;
    NoteCommitted(replica, committed);
    replica.rank = error;
  }
}

std::vector<int> Membership::Admit(std::shared_ptr<const cluster::View> view,
                                   int64_t inline_bytes) {
  view_ = std::move(view);
  std::vector<int> vacant;
  for (int rank = 0; rank < static_cast<int>(view_->members.size()); ++rank) {
    const cluster::Member& member = view_->members[rank];
    if (member.worker != self_.index) continue;
    Replica* replica =
        devices_.contains(member.device) ? &*table_[member.device] : nullptr;
    if (replica == nullptr || !replica->state.waiting ||
        replica->state.member != member) {
      vacant.push_back(rank);
      continue;
    }
    replica->state.waiting = replica->contested = false;
    replica->state.excluded.clear();
    replica->state.run = view_->run;
    replica->state.epoch = view_->epoch;
    replica->state.committed = view_->committed;
    replica->rank = rank;
    if (!replica->repeats) Confirm(member.device, inline_bytes);
  }
  // The resolver's next join status is on its way; this one counted those
  // admitted.
  join_status_.joiners = 0;
  resolver_.Report();
  return vacant;
}

void Membership::OnJoinStatus(cluster::JoinStatus join_status, absl::Time now) {
  if (now - worsened_ >= kMoment && IsWorse(join_status, join_status_)) {
    earlier_ = std::move(join_status_);
    worsened_ = now;
  }
  join_status_ = std::move(join_status);
  join_status_time_ = now;
}

void Membership::Tick(absl::Time now) {
  for (const int device : devices_) {
    Replica& replica = *table_[device];
    if (!replica.state.waiting) continue;
    const absl::string_view call = replica.has_joined() ? "reform" : "connect";
    if (now - replica.asked >= replica.timeout) {
      Reject(device,
             ExplainWait(replica,
                         absl::StrCat("Timeout in ", call, " after ",
                                      FormatSeconds(replica.timeout), "."),
                         now));
      resolver_.Report();
    } else if (replica.warning.IsDue(now)) {
      const absl::Status warning =
          ExplainWait(replica,
                      absl::StrCat(call, " has waited ",
                                   FormatSeconds(now - replica.asked), ":"),
                      now);
      network_.Log(warning.message());
      replica.listener->OnWaiting(warning.message());
    }
  }
}

void Membership::ExtendTimeout(int device, absl::Duration by) {
  table_[device]->timeout += by;
  table_[device]->warning.Postpone(by);
}

absl::Status Membership::ExplainWait(const Replica& replica,
                                     absl::string_view headline,
                                     absl::Time now) const {
  if (!resolver_.store_fault().empty()) {
    return absl::DeadlineExceededError(
        absl::StrCat(headline, "\n  ", resolver_.store_fault()));
  }
  // The resolver answers every new request at once, and then at every
  // heartbeat.
  if (!resolver_.connected() ||
      (join_status_time_ < replica.asked && !replica.repeats) ||
      now - join_status_time_ > 3 * cluster::HeartbeatInterval(self_.spec)) {
    return absl::DeadlineExceededError(
        absl::StrCat(headline, "\n  ", resolver_.DescribeSilence()));
  }
  const bool just_worsened = worsened_ > replica.asked &&
                             now - worsened_ < kMoment &&
                             IsWorse(join_status_, earlier_);
  const cluster::JoinStatus& join_status =
      just_worsened ? earlier_ : join_status_;
  std::string message = absl::StrCat(headline, join_status.missing);
  if (replica.state.min_size > 1) {
    absl::StrAppend(&message, "\n  min_size is ", replica.state.min_size);
  }
  return collectives::Fault(absl::StatusCode::kDeadlineExceeded, message,
                            join_status.missing_ranks);
}

}  // namespace muster::server
