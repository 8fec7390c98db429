#include "cluster/resolver/election.h"

#include <utility>

#include "absl/strings/str_cat.h"

namespace muster::cluster {
namespace {

constexpr absl::Duration kRenewalInterval = absl::Milliseconds(500);

// All workers may be asking at once.
absl::Duration LookInterval(const ClusterSpec& spec) {
  return absl::Milliseconds(100 + spec.workers.size());
}

// etcd takes 128 operations and 1.5 MiB in a transaction.
StoreRequest::Views FirstFew(const StoreRequest::Views& views) {
  constexpr size_t kMostViews = 64;
  constexpr size_t kMostMembers = 2048;
  StoreRequest::Views few;
  size_t members = 0;
  for (const auto& [job, view] : views) {
    members += view ? view->members.size() : 0;
    if (few.size() == kMostViews || (members > kMostMembers && !few.empty()))
      break;
    few[job] = view;
  }
  return few;
}

}  // namespace

Election::Election(const ClusterSpec& spec, int worker, uint64_t incarnation,
                   Host& host)
    : spec_(spec), worker_(worker), incarnation_(incarnation), host_(host) {}

void Election::Tick(absl::Time now, bool is_served) {
  now_ = now;
  is_served_ = is_served;
  if (is_served && resolver_ == nullptr) fault_.clear();
  AskNext();
}

void Election::Resign() {
  resigns_ = true;
  if (resolver_ != nullptr) host_.StepDown();
  resolver_ = nullptr;
  AskNext();
}

void Election::Put(const std::string& job, std::shared_ptr<const View> view) {
  unstored_[job] = std::move(view);
  if (fault_.empty()) AskNext();
}

void Election::AskNext() {
  if (asked_) return;
  if (resigns_) {
    if (lease_ != 0) Ask(Kind::kRevoke);
  } else if (resolver_ == nullptr) {
    if (is_served_ || now_ < next_look_) return;
    next_look_ = now_ + LookInterval(spec_);
    Ask(Kind::kRead);
  } else if (now_ >= next_look_) {
    next_look_ = now_ + kRenewalInterval;
    Ask(Kind::kRenew);
  } else if (!unstored_.empty() && fault_.empty()) {
    Ask(Kind::kWrite);
  }
}

void Election::Ask(Kind kind) {
  asked_ = {.kind = kind, .lease = lease_};
  if (kind == Kind::kWrite && resolver_ != nullptr) {
    asked_->revision = office_->revision;
    asked_->views = FirstFew(unstored_);
  }
  host_.Ask(*asked_);
}

void Election::OnReply(const absl::StatusOr<StoreReply>& reply) {
  const StoreRequest request = *std::exchange(asked_, std::nullopt);
  if (request.kind == Kind::kRevoke) {
    lease_ = 0;
    return;
  }
  if (resigns_) return AskNext();
  if (!reply.ok()) {
    // An office that it may have taken falls vacant with the lease.
    if (resolver_ == nullptr) lease_ = 0;
    next_look_ = now_ + LookInterval(spec_);
    return SetFault(absl::StrCat(
        spec_.DescribeEtcd(), " does not answer: ", reply.status().message()));
  }
  if (request.kind == Kind::kGrant) {
    lease_ = reply->lease;
    return Ask(Kind::kWrite);
  }
  if (request.kind == Kind::kRenew) {
    // A lease may outlast the office, and a deposed member of etcd renews any.
    if (reply->lease == 0) StepDown();
    return Ask(Kind::kRead);
  }
  OnOffice(request, *reply);
  SetFault("");
  AskNext();
}

void Election::OnOffice(const StoreRequest& request, const StoreReply& reply) {
  const std::optional<Office> last = std::exchange(office_, reply.office);
  const bool is_same = last && office_ && last->term == office_->term &&
                       last->worker == office_->worker &&
                       last->incarnation == office_->incarnation;
  if (!is_same) StepDown();
  if (!office_) return Ask(Kind::kGrant);
  if (resolver_ != nullptr) {
    // If not, a write that was given up has come through, and this is repeated.
    if (reply.is_written) OnWritten(request.views);
    return;
  }
  const bool has_won = reply.is_written && office_->worker == worker_ &&
                       office_->incarnation == incarnation_;
  lease_ = has_won ? request.lease : 0;
  if (has_won) resolver_ = &host_.Lead(reply.views);
  if (!is_same) host_.Follow(office_->worker);
}

void Election::OnWritten(const StoreRequest::Views& views) {
  for (const auto& [job, view] : views) {
    if (unstored_[job] == view) unstored_.erase(job);
  }
  for (const auto& [job, view] : views) {
    if (view) resolver_->OnStored(view, now_);
  }
}

void Election::SetFault(std::string fault) {
  fault_ = std::move(fault);
  if (resolver_ != nullptr) resolver_->SetStoreFault(fault_);
}

void Election::StepDown() {
  if (resolver_ == nullptr) return;
  resolver_ = nullptr;
  lease_ = 0;
  unstored_.clear();
  host_.StepDown();
}

}  // namespace muster::cluster
