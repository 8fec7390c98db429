#include "server/subgroup_desk.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/fault.h"
#include "collectives/inquest.h"
#include "collectives/mismatch.h"

namespace muster::server {
namespace {

using collectives::Fault;
using collectives::FormatRanks;
using collectives::FormatSeconds;
using Code = absl::StatusCode;

std::string NameOf(const cluster::Claim& claim) {
  return absl::StrCat("group key ", claim.key);
}

// Those outside the largest set that agrees are at fault.
absl::Status ExplainConflict(const collectives::Roster& world,
                             const cluster::Assembly& assembly) {
  const std::vector<int>& sizes = assembly.sizes;
  const int majority =
      *std::max_element(sizes.begin(), sizes.end(), [&](int a, int b) {
        return std::count(sizes.begin(), sizes.end(), a) <
               std::count(sizes.begin(), sizes.end(), b);
      });
  std::vector<collectives::Finding> findings;
  findings.reserve(sizes.size());
  for (size_t i = 0; i < sizes.size(); ++i) {
    findings.push_back({assembly.ranks[i], sizes[i] != majority,
                        absl::StrCat("group size ", sizes[i])});
  }
  return Report(Code::kInvalidArgument,
                absl::StrCat("Size mismatch in group key ", assembly.key,
                             ": the group sizes must be equal."),
                world, findings);
}

}  // namespace

void SubgroupDesk::Ask(int device, int rank, SubgroupRequest request,
                       absl::Time now) {
  if (!request.claim) {
    Waiter waiter{device, rank, std::move(request), now};
    waiter.patience_ends =
        now + std::min(collectives::kRetryWait, waiter.request.timeout);
    if (!Serve(waiter, now)) waiters_.push_back(std::move(waiter));
    return;
  }
  if (!request.spec.refusal.ok()) {
    return request.port->Fail(
        Fault(Code::kInvalidArgument,
              absl::StrCat("Bad argument in ", NameOf(*request.claim), ": ",
                           request.spec.refusal.message(), "."),
              {rank}));
  }
  const int size = groups_.world().roster().size();
  if (request.claim->size < 1 || request.claim->size > size) {
    return request.port->Fail(
        Fault(Code::kInvalidArgument,
              absl::StrCat("Bad argument in ", NameOf(*request.claim),
                           ": a group of ", request.claim->size,
                           " cannot be assembled from ", size, " replicas."),
              {rank}));
  }
  if (membership_.replicas()[device]->state.claims.size() >=
      cluster::kMaxClaims) {
    return request.port->Fail(
        Fault(Code::kResourceExhausted,
              absl::StrCat("Limit exceeded: a replica may wait for ",
                           cluster::kMaxClaims, " group keys at once."),
              {rank}));
  }
  waiters_.push_back({device, rank, std::move(request), now,
                      now + collectives::kFirstWarning});
  Announce(device);
}

bool SubgroupDesk::Serve(Waiter& waiter, absl::Time now) {
  if (waiter.request.claim) return ServeClaim(waiter, now);
  if (waiter.refusal.ok()) return Open(waiter, now);
  if (now < waiter.patience_ends) return false;
  waiter.request.port->Fail(waiter.refusal);
  return true;
}

bool SubgroupDesk::Open(Waiter& waiter, absl::Time now) {
  SubgroupRequest& request = waiter.request;
  const std::optional<collectives::Groups::Answer> answer =
      groups_.Open(waiter.rank, request.spec,
                   /*may_wait=*/now < waiter.patience_ends, now);
  if (!answer) return false;
  const absl::Duration left = request.timeout - (now - waiter.asked);
  if (!answer->opening.ok()) {
    waiter.refusal = answer->opening.status();
    waiter.patience_ends = now + std::min(answer->delay, left);
    if (now < waiter.patience_ends) return false;
    request.port->Fail(waiter.refusal);
    return true;
  }
  request.on_opened(*answer->opening);
  collectives::Submission creation = CreationOf(*answer->opening);
  creation.timeout = left;
  creation.port = std::move(request.port);
  groups_.Submit(waiter.rank, std::move(creation), now);
  return true;
}

void SubgroupDesk::Tell(const Waiter& waiter, const absl::Status& error,
                        absl::Time now) {
  waiter.request.port->Fail(
      waiter.refusal.ok()
          ? groups_.Tell(waiter.rank, waiter.request.spec.parent, error, now)
          : waiter.refusal);
}

void SubgroupDesk::Remove(Waiters::iterator waiter) {
  const int device = waiter->device;
  const bool claimed = waiter->request.claim.has_value();
  waiters_.erase(waiter);
  if (claimed) Announce(device);
}

void SubgroupDesk::Review(absl::Time now) {
  for (auto next = waiters_.begin(); next != waiters_.end();) {
    const auto waiter = next++;
    if (Serve(*waiter, now)) Remove(waiter);
  }
}

void SubgroupDesk::Fail(std::optional<int> device, const absl::Status& error,
                        absl::Time now) {
  for (auto next = waiters_.begin(); next != waiters_.end();) {
    const auto waiter = next++;
    if (waiter->device != device.value_or(waiter->device)) continue;
    Tell(*waiter, error, now);
    Remove(waiter);
  }
}

void SubgroupDesk::Cancel(const collectives::Port& port, absl::Time now) {
  const auto waiter = std::find_if(
      waiters_.begin(), waiters_.end(),
      [&](const Waiter& each) { return each.request.port.get() == &port; });
  if (waiter == waiters_.end()) return;
  Tell(*waiter,
       Fault(Code::kCancelled,
             absl::StrCat(
                 "Abort: ", groups_.world().roster().Describe({waiter->rank}),
                 " cancelled its wait for a subgroup."),
             {waiter->rank}),
       now);
  Remove(waiter);
}

const cluster::Assembly* SubgroupDesk::AssemblyOf(const Waiter& waiter) const {
  const cluster::Standing& standing = membership_.standing();
  const collectives::Roster& world = groups_.world().roster();
  if (standing.group_key != world.key) return nullptr;
  const auto is_rank = [&](int rank) {
    return rank >= 0 && rank < world.size();
  };
  for (const cluster::Assembly& assembly : standing.assemblies) {
    if (assembly.key == waiter.request.claim->key &&
        std::all_of(assembly.ranks.begin(), assembly.ranks.end(), is_rank)) {
      return &assembly;
    }
  }
  return nullptr;
}

bool SubgroupDesk::ServeClaim(Waiter& waiter, absl::Time now) {
  SubgroupRequest& request = waiter.request;
  const std::string name = NameOf(*request.claim);
  const absl::Duration waited = now - waiter.asked;
  const cluster::Assembly* assembly = AssemblyOf(waiter);
  absl::Status error;
  if (assembly != nullptr && assembly->conflicts()) {
    error = ExplainConflict(groups_.world().roster(), *assembly);
  } else if (assembly != nullptr && assembly->complete()) {
    error = CheckPlace(waiter, *assembly);
    if (error.ok()) {
      request.spec = {.ranks = assembly->ranks, .name = name};
      request.claim.reset();
      Announce(waiter.device);
      waiter.patience_ends = now + collectives::kRetryWait;
      return Open(waiter, now);
    }
  } else if (waited >= request.timeout) {
    error =
        ExplainWait(waiter, absl::StrCat("Timeout in ", name, " after ",
                                         FormatSeconds(request.timeout), ":"));
  } else {
    error = groups_.CheckAvailable(request.claim->size);
  }

  if (!error.ok()) {
    Tell(waiter, error, now);
  } else if (now >= waiter.next_warning) {
    waiter.next_warning = now + collectives::kNextWarning;
    request.port->Warn(
        ExplainWait(waiter, absl::StrCat(name, " has waited ",
                                         FormatSeconds(waited), ":"))
            .message());
  }
  return !error.ok();
}

absl::Status SubgroupDesk::CheckPlace(const Waiter& waiter,
                                      const cluster::Assembly& assembly) const {
  const cluster::Claim& claim = *waiter.request.claim;
  const bool same_size = std::cmp_equal(claim.size, assembly.ranks.size());
  if (same_size && std::count(assembly.ranks.begin(), assembly.ranks.end(),
                              waiter.rank) > 0) {
    return absl::OkStatus();
  }
  return Fault(
      Code::kInvalidArgument,
      absl::StrCat(
          "Size mismatch in ", NameOf(claim), ": it stands for the group of ",
          assembly.ranks.size(), " that holds ", FormatRanks(assembly.ranks),
          ", and ", groups_.world().roster().Describe({waiter.rank}),
          same_size ? " is one too many."
                    : absl::StrCat(" gave the size ", claim.size, ".")),
      {waiter.rank});
}

absl::Status SubgroupDesk::ExplainWait(const Waiter& waiter,
                                       absl::string_view headline) const {
  const cluster::Assembly* assembly = AssemblyOf(waiter);
  if (assembly == nullptr || !membership_.resolver_connected()) {
    return absl::DeadlineExceededError(
        absl::StrCat(headline, " the resolver does not answer."));
  }
  std::vector<int> absent;
  for (int rank = 0; rank < groups_.world().roster().size(); ++rank) {
    if (!std::binary_search(assembly->ranks.begin(), assembly->ranks.end(),
                            rank))
      absent.push_back(rank);
  }
  return Fault(Code::kDeadlineExceeded,
               absl::StrCat(headline, " it needs ", waiter.request.claim->size,
                            " replicas, and has only ",
                            FormatRanks(assembly->ranks), "."),
               absent);
}

void SubgroupDesk::Announce(int device) {
  std::vector<cluster::Claim> claims;
  for (const Waiter& waiter : waiters_) {
    if (waiter.device == device && waiter.request.claim)
      claims.push_back(*waiter.request.claim);
  }
  membership_.SetClaims(device, std::move(claims));
}

}  // namespace muster::server
