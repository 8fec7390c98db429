#include "server/worker/membership.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "cluster/spec/device.h"
#include "collectives/base/errors.h"
#include "collectives/base/status_macros.h"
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

std::optional<cluster::GpuInfo> DescribeGpu(const Identity& self, int device) {
  const std::optional<int> index = self.devices.GpuAt(device);
  return index ? std::optional(self.gpus.at(*index)) : std::nullopt;
}

}  // namespace

Membership::Membership(const Identity& self, const cluster::StallClock& clock,
                       Network& network)
    : self_(self),
      clock_(clock),
      network_(network),
      replicas_(self.devices.size()) {}

absl::StatusOr<int> Membership::Attach(const AttachRequest& request,
                                       Listener& listener, absl::Time now) {
  constexpr size_t kMostHostBytes = 255;
  MUSTER_ASSIGN_OR_RETURN(const int device, ChooseDevice(request.device));
  Replica& replica = replicas_[device].emplace();
  replica.state.member = {
      .worker = self_.index,
      .worker_incarnation = self_.incarnation,
      .device = device,
      .incarnation = ++incarnations_,
      .host = collectives::Printable(request.host, kMostHostBytes),
      .pid = request.pid,
      .gpu = DescribeGpu(self_, device)};
  replica.listener = &listener;
  replica.label =
      collectives::Printable(request.label, collectives::kMaxNameBytes);
  replica.rank =
      absl::FailedPreconditionError("The replica has not joined yet.");
  // It joins an epoch of any size, but only members can start one without all.
  Ask(replica, 1, request.timeout, now);
  return device;
}

absl::StatusOr<int> Membership::ChooseDevice(const std::string& wanted) const {
  if (wanted.empty()) {
    const auto free =
        std::find(replicas_.begin(), replicas_.end(), std::nullopt);
    if (free != replicas_.end())
      return static_cast<int>(free - replicas_.begin());
    return absl::AlreadyExistsError(absl::StrCat(
        "Every device of ", self_.task().ToString(),
        " has a replica already; it has ", self_.devices.size(), "."));
  }
  absl::StatusOr<int> device =
      cluster::ParseDevice(wanted, self_.task(), self_.devices);
  if (device.ok() && replicas_[*device]) {
    return absl::AlreadyExistsError(absl::StrCat(
        "The device has a replica already: ",
        cluster::Describe(replicas_[*device]->state.member, self_.spec), "."));
  }
  return device;
}

void Membership::Detach(int device) {
  replicas_[device].reset();
  SendReport();
}

void Membership::Reform(int device, int min_size, absl::Duration timeout,
                        int64_t committed, absl::Time now) {
  NoteCommitted(*replicas_[device], committed);
  Ask(*replicas_[device], min_size, timeout, now);
}

void Membership::Ask(Replica& replica, int min_size, absl::Duration timeout,
                     absl::Time now) {
  ++replica.state.member.ticket;
  replica.state.waiting = true;
  replica.repeats = false;
  replica.state.min_size = min_size;
  replica.asked = now;
  replica.timeout = timeout;
  replica.warning = collectives::WarningTimer(now);
  SendReport();
}

void Membership::Repeat(int device, int min_size, absl::Duration timeout,
                        absl::Time now) {
  Replica& replica = *replicas_[device];
  replica.repeats = true;
  replica.state.min_size = min_size;
  replica.asked = now;
  replica.timeout = timeout;
  SendReport();
}

void Membership::Confirm(int device, int64_t inline_bytes) {
  Replica& replica = *replicas_[device];
  replica.repeats = false;
  replica.listener->OnJoined(JoinResult{*replica.rank, view_, inline_bytes});
}

void Membership::SetJoinRequests(
    int device, std::vector<cluster::JoinRequest> join_requests) {
  replicas_[device]->state.join_requests = std::move(join_requests);
  SendReport();
}

void Membership::NoteCommitted(Replica& replica, int64_t committed) const {
  if (replica.rank.ok()) replica.state.committed = view_->committed + committed;
}

void Membership::Dismiss(const absl::Status& error, int64_t committed) {
  for (std::optional<Replica>& replica : replicas_) {
    if (!replica || !replica->rank.ok()) continue;
    NoteCommitted(*replica, committed);
    replica->rank = error;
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
        member.device < self_.devices.size() && replicas_[member.device]
            ? &*replicas_[member.device]
            : nullptr;
    if (replica == nullptr || !replica->state.waiting ||
        replica->state.member != member) {
      vacant.push_back(rank);
      continue;
    }
    replica->state.waiting = false;
    replica->state.epoch = view_->epoch;
    replica->state.committed = view_->committed;
    replica->rank = rank;
    if (!replica->repeats) Confirm(member.device, inline_bytes);
  }
  // The resolver's next join status is on its way; this one counted those
  // admitted.
  join_status_.joiners = 0;
  SendReport();
  return vacant;
}

void Membership::OnResolverUp() {
  resolver_connected_ = true;
  refusal_.clear();
  resolver_heard_ = clock_.awake();
  SendReport(/*with_view=*/true);
}

void Membership::OnResolverDown(absl::string_view refusal) {
  resolver_connected_ = false;
  refusal_ = std::string(refusal);
}

void Membership::OnJoinStatus(cluster::JoinStatus join_status, absl::Time now) {
  if (now - worsened_ >= kMoment && IsWorse(join_status, join_status_)) {
    earlier_ = std::move(join_status_);
    worsened_ = now;
  }
  join_status_ = std::move(join_status);
  join_status_time_ = now;
  resolver_heard_ = clock_.awake();
}

void Membership::Tick(absl::Time now) {
  if (resolver_connected_ &&
      clock_.awake() - resolver_heard_ > self_.spec.heartbeat_timeout) {
    resolver_connected_ = false;
    network_.ResetResolverLink();
  }
  bool must_report =
      clock_.awake() - reported_ >= cluster::HeartbeatInterval(self_.spec);
  for (std::optional<Replica>& replica : replicas_) {
    if (!replica || !replica->state.waiting) continue;
    const absl::string_view call =
        replica->state.epoch == 0 ? "connect" : "reform";
    if (now - replica->asked >= replica->timeout) {
      replica->state.waiting = false;
      must_report = true;
      replica->listener->OnJoined(
          ExplainWait(*replica,
                      absl::StrCat("Timeout in ", call, " after ",
                                   FormatSeconds(replica->timeout), "."),
                      now));
      replica->repeats = false;
    } else if (replica->warning.IsDue(now)) {
      const absl::Status warning =
          ExplainWait(*replica,
                      absl::StrCat(call, " has waited ",
                                   FormatSeconds(now - replica->asked), ":"),
                      now);
      network_.Log(warning.message());
      replica->listener->OnWaiting(warning.message());
    }
  }
  if (must_report) SendReport();
}

void Membership::ExtendTimeout(int device, absl::Duration by) {
  replicas_[device]->timeout += by;
  replicas_[device]->warning.Postpone(by);
}

void Membership::SendReport(bool with_view) {
  reported_ = clock_.awake();
  if (!resolver_connected_) return;
  cluster::Report report{.devices = self_.devices,
                         .view = with_view ? view_ : nullptr};
  for (const std::optional<Replica>& replica : replicas_) {
    if (replica) report.replicas.push_back(replica->state);
  }
  network_.SendReport(report);
}

absl::Status Membership::ExplainWait(const Replica& replica,
                                     absl::string_view headline,
                                     absl::Time now) const {
  const cluster::ClusterSpec& spec = self_.spec;
  // The resolver answers every new request at once, and then at every
  // heartbeat.
  if (!resolver_connected_ ||
      (join_status_time_ < replica.asked && !replica.repeats) ||
      now - join_status_time_ > 3 * cluster::HeartbeatInterval(spec)) {
    return absl::DeadlineExceededError(absl::StrCat(
        headline, "\n  the resolver (",
        spec.resolver ? spec.resolver->ToString()
                      : absl::StrCat("in ", spec.workers[0].task.ToString(),
                                     ", ", spec.workers[0].address.ToString()),
        refusal_.empty() ? ") does not answer" : ") refuses this worker: ",
        refusal_));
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
