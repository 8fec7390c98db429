#include "server/worker/subgroup_rendezvous.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/agreement/mismatch.h"
#include "collectives/base/errors.h"
#include "collectives/base/text.h"

namespace muster::server {
namespace {

using collectives::Fault;
using collectives::FormatRanks;
using collectives::FormatSeconds;
using Code = absl::StatusCode;

std::string NameOf(const cluster::JoinRequest& join_request) {
  return absl::StrCat("group key ", join_request.key);
}

// Those outside the largest set that agrees are at fault.
absl::Status ExplainConflict(const collectives::GroupView& world,
                             const cluster::PendingGroup& pending_group) {
  const std::vector<int>& sizes = pending_group.sizes;
  const int majority =
      *std::max_element(sizes.begin(), sizes.end(), [&](int a, int b) {
        return std::count(sizes.begin(), sizes.end(), a) <
               std::count(sizes.begin(), sizes.end(), b);
      });
  std::vector<collectives::Finding> findings;
  findings.reserve(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    findings.push_back({pending_group.ranks[i], sizes[i] != majority,
                        absl::StrCat("group size ", sizes[i])});
  }
  return ErrorWithFindings(
      Code::kInvalidArgument,
      absl::StrCat("Size mismatch in group key ", pending_group.key,
                   ": the group sizes must be equal."),
      world, findings);
}

}  // namespace

void SubgroupRendezvous::Ask(int device, collectives::WorldRank rank,
                             SubgroupRequest request, absl::Time now) {
  if (!request.join_request) {
    Waiter waiter{device, rank, std::move(request), now};
    waiter.patience_ends =
        now + std::min(collectives::kRetryWait, waiter.request.timeout);
    if (!Serve(waiter, now)) waiters_.push_back(std::move(waiter));
    return;
  }
  if (!request.spec.refusal.ok()) {
    return request.buffers->Fail(
        Fault(Code::kInvalidArgument,
              absl::StrCat("Bad argument in ", NameOf(*request.join_request),
                           ": ", request.spec.refusal.message(), "."),
              {ToInt(rank)}));
  }
  const int size = groups_.world().view().size();
  if (request.join_request->size < 1 || request.join_request->size > size) {
    return request.buffers->Fail(
        Fault(Code::kInvalidArgument,
              absl::StrCat("Bad argument in ", NameOf(*request.join_request),
                           ": a group of ", request.join_request->size,
                           " cannot be assembled from ", size, " replicas."),
              {ToInt(rank)}));
  }
  if (membership_.replica(device).state.join_requests.size() >=
      cluster::kMaxJoinRequests) {
    return request.buffers->Fail(
        Fault(Code::kResourceExhausted,
              absl::StrCat("Limit exceeded: a replica may wait for ",
                           cluster::kMaxJoinRequests, " group keys at once."),
              {ToInt(rank)}));
  }
  waiters_.push_back(
      {device, rank, std::move(request), now, collectives::WarningTimer(now)});
  Announce(device);
}

bool SubgroupRendezvous::Serve(Waiter& waiter, absl::Time now) {
  if (waiter.request.join_request) return ServeJoinRequest(waiter, now);
  if (waiter.refusal.ok()) return Open(waiter, now);
  if (now < waiter.patience_ends) return false;
  waiter.request.buffers->Fail(waiter.refusal);
  return true;
}

bool SubgroupRendezvous::Open(Waiter& waiter, absl::Time now) {
  SubgroupRequest& request = waiter.request;
  const std::optional<collectives::GroupTable::Answer> answer =
      groups_.Open(waiter.rank, request.spec,
                   /*may_wait=*/now < waiter.patience_ends, now);
  if (!answer) return false;
  const absl::Duration left = request.timeout - (now - waiter.asked);
  if (!answer->opening.ok()) {
    waiter.refusal = answer->opening.status();
    waiter.patience_ends = now + std::min(answer->delay, left);
    if (now < waiter.patience_ends) return false;
    request.buffers->Fail(waiter.refusal);
    return true;
  }
  request.on_opened(*answer->opening);
  collectives::Submission creation =
      CreationOf(*answer->opening, request.spec.site);
  creation.timeout = left;
  creation.buffers = std::move(request.buffers);
  groups_.Submit(waiter.rank, std::move(creation), now);
  return true;
}

void SubgroupRendezvous::Tell(const Waiter& waiter, const absl::Status& error,
                              absl::Time now) {
  waiter.request.buffers->Fail(
      waiter.refusal.ok()
          ? groups_.Tell(waiter.rank, waiter.request.spec.parent, error, now)
          : waiter.refusal);
}

void SubgroupRendezvous::Remove(Waiters::iterator waiter) {
  const int device = waiter->device;
  const bool requested = waiter->request.join_request.has_value();
  waiters_.erase(waiter);
  if (requested) Announce(device);
}

void SubgroupRendezvous::Review(absl::Time now) {
  for (auto next = waiters_.begin(); next != waiters_.end();) {
    const auto waiter = next++;
    if (Serve(*waiter, now)) Remove(waiter);
  }
}

void SubgroupRendezvous::Fail(std::optional<int> device,
                              const absl::Status& error, absl::Time now) {
  for (auto next = waiters_.begin(); next != waiters_.end();) {
    const auto waiter = next++;
    if (waiter->device != device.value_or(waiter->device)) continue;
    Tell(*waiter, error, now);
    Remove(waiter);
  }
}

void SubgroupRendezvous::Cancel(const collectives::CallBuffers& buffers,
                                absl::Time now) {
  const auto waiter =
      std::find_if(waiters_.begin(), waiters_.end(), [&](const Waiter& each) {
        return each.request.buffers.get() == &buffers;
      });
  if (waiter == waiters_.end()) return;
  Tell(
      *waiter,
      Fault(Code::kCancelled,
            absl::StrCat("Abort: ",
                         groups_.world().view().Describe({ToInt(waiter->rank)}),
                         " cancelled its wait for a subgroup."),
            {ToInt(waiter->rank)}),
      now);
  Remove(waiter);
}

const cluster::PendingGroup* SubgroupRendezvous::PendingGroupOf(
    const Waiter& waiter) const {
  const cluster::JoinStatus& join_status = membership_.join_status();
  const collectives::GroupView& world = groups_.world().view();
  if (join_status.group_key != world.key) return nullptr;
  const auto is_rank = [&](int rank) {
    return rank >= 0 && rank < world.size();
  };
  for (const cluster::PendingGroup& pending_group :
       join_status.pending_groups) {
    if (pending_group.key == waiter.request.join_request->key &&
        std::all_of(pending_group.ranks.begin(), pending_group.ranks.end(),
                    is_rank)) {
      return &pending_group;
    }
  }
  return nullptr;
}

bool SubgroupRendezvous::ServeJoinRequest(Waiter& waiter, absl::Time now) {
  SubgroupRequest& request = waiter.request;
  const std::string name = NameOf(*request.join_request);
  const absl::Duration waited = now - waiter.asked;
  const cluster::PendingGroup* pending_group = PendingGroupOf(waiter);
  absl::Status error;
  if (pending_group != nullptr && pending_group->conflicts()) {
    error = ExplainConflict(groups_.world().view(), *pending_group);
  } else if (pending_group != nullptr && pending_group->complete()) {
    error = CheckPlace(waiter, *pending_group);
    if (error.ok()) {
      request.spec = {.ranks = pending_group->ranks,
                      .name = name,
                      .site = request.spec.site};
      request.join_request.reset();
      Announce(waiter.device);
      waiter.patience_ends = now + collectives::kRetryWait;
      return Open(waiter, now);
    }
  } else if (waited >= request.timeout) {
    error =
        ExplainWait(waiter, absl::StrCat("Timeout in ", name, " after ",
                                         FormatSeconds(request.timeout), ":"));
  } else {
    error = groups_.CheckAvailable(request.join_request->size);
  }

  if (!error.ok()) {
    Tell(waiter, error, now);
  } else if (waiter.warning.IsDue(now)) {
    request.buffers->Warn(
        ExplainWait(waiter, absl::StrCat(name, " has waited ",
                                         FormatSeconds(waited), ":"))
            .message());
  }
  return !error.ok();
}

absl::Status SubgroupRendezvous::CheckPlace(
    const Waiter& waiter, const cluster::PendingGroup& pending_group) const {
  const cluster::JoinRequest& join_request = *waiter.request.join_request;
  const bool same_size =
      std::cmp_equal(join_request.size, pending_group.ranks.size());
  if (same_size &&
      std::count(pending_group.ranks.begin(), pending_group.ranks.end(),
                 ToInt(waiter.rank)) > 0) {
    return absl::OkStatus();
  }
  return Fault(
      Code::kInvalidArgument,
      absl::StrCat(
          "Size mismatch in ", NameOf(join_request),
          ": it stands for the group of ", pending_group.ranks.size(),
          " that holds ", FormatRanks(pending_group.ranks), ", and ",
          groups_.world().view().Describe({ToInt(waiter.rank)}),
          same_size ? " is one too many."
                    : absl::StrCat(" gave the size ", join_request.size, ".")),
      {ToInt(waiter.rank)});
}

absl::Status SubgroupRendezvous::ExplainWait(const Waiter& waiter,
                                             absl::string_view headline) const {
  const cluster::PendingGroup* pending_group = PendingGroupOf(waiter);
  if (pending_group == nullptr || !membership_.resolver_connected()) {
    return absl::DeadlineExceededError(
        absl::StrCat(headline, " the resolver does not answer."));
  }
  std::vector<int> absent;
  for (int rank = 0; rank < groups_.world().view().size(); ++rank) {
    if (!std::binary_search(pending_group->ranks.begin(),
                            pending_group->ranks.end(), rank))
      absent.push_back(rank);
  }
  return Fault(
      Code::kDeadlineExceeded,
      absl::StrCat(headline, " it needs ", waiter.request.join_request->size,
                   " replicas, and has only ",
                   FormatRanks(pending_group->ranks), "."),
      absent);
}

void SubgroupRendezvous::Announce(int device) {
  std::vector<cluster::JoinRequest> join_requests;
  for (const Waiter& waiter : waiters_) {
    if (waiter.device == device && waiter.request.join_request)
      join_requests.push_back(*waiter.request.join_request);
  }
  membership_.SetJoinRequests(device, std::move(join_requests));
}

}  // namespace muster::server
