#include "client/cli/status/cluster_state.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace muster::cli {
namespace {

// One worker's account of one epoch of a group.
struct Account {
  const v1::WorkerStatus* worker;
  const v1::GroupStatus* group;
};

std::optional<v1::RecentCall> LastCall(const Account& account, int rank) {
  const auto& calls = account.worker->recent_calls();
  const auto last =
      std::find_if(calls.rbegin(), calls.rend(), [&](const auto& call) {
        return call.rank() == rank && call.epoch() == account.group->epoch() &&
               call.group_key() == account.group->key();
      });
  if (last == calls.rend()) return std::nullopt;
  return *last;
}

// Its worker no longer lists such a call, and where rows go through a tree, no
// other knows of it. Only a call without a key or a partner has its own number.
bool HasFinished(const Account& account, int rank,
                 const v1::PendingCall& pending) {
  if (pending.has_key() || !pending.concerns().empty()) return false;
  return std::ranges::any_of(
      account.worker->recent_calls(), [&](const v1::RecentCall& call) {
        return call.rank() == rank && call.epoch() == account.group->epoch() &&
               call.group_key() == account.group->key() && call.code() == 0 &&
               call.title() == pending.title();
      });
}

std::optional<v1::MemberCall> CurrentCall(const v1::WorkerStatus& worker,
                                          const v1::GroupStatus& group,
                                          int rank) {
  for (const v1::DeviceStatus& device : worker.devices()) {
    if (device.has_current_call() && rank < group.world_ranks_size() &&
        device.job() == group.job() &&
        device.rank() == group.world_ranks(rank)) {
      return device.current_call();
    }
  }
  return std::nullopt;
}

CallState MergeCall(const std::vector<const v1::PendingCall*>& reports,
                    const std::map<int, Account>& account_of_rank,
                    const v1::GroupStatus& group,
                    const std::vector<Answer>& daemons) {
  CallState call = {.title = reports.front()->title()};
  std::set<int> arrived;
  std::map<int, std::string> sites;
  for (const v1::PendingCall* report : reports) {
    call.waited_seconds =
        std::max(call.waited_seconds, report->waited_seconds());
    call.moving |= report->moving();
    call.engine = std::max(call.engine, report->engine());
    arrived.insert(report->arrived().begin(), report->arrived().end());
    for (const v1::PendingCall::Callers& callers : report->callers()) {
      for (const int rank : callers.ranks()) sites[rank] = callers.site();
    }
  }
  for (const auto& [rank, site] : sites) call.callers[site].push_back(rank);
  const auto& concerns = reports.front()->concerns();
  for (int rank = 0; rank < group.member_workers_size(); ++rank) {
    if (!concerns.empty() &&
        std::count(concerns.begin(), concerns.end(), rank) == 0)
      continue;
    const auto account = account_of_rank.find(rank);
    const size_t worker = group.member_workers(rank);
    if (call.moving || arrived.contains(rank) ||
        (account != account_of_rank.end() &&
         HasFinished(account->second, rank, *reports.front()))) {
      call.arrived.push_back(rank);
    } else if (account != account_of_rank.end()) {
      call.missing.push_back(
          {rank, LastCall(account->second, rank),
           CurrentCall(*account->second.worker, group, rank)});
    } else if (worker < daemons.size() && daemons[worker].status.ok()) {
      // Its worker knows nothing of the group.
      call.missing.push_back(
          {rank, std::nullopt,
           CurrentCall(*daemons[worker].status, group, rank)});
    } else {
      call.unknown.push_back(rank);
    }
  }
  return call;
}

GroupSummary MergeGroup(const std::vector<Account>& accounts,
                        const std::vector<Answer>& daemons) {
  const v1::GroupStatus& first = *accounts.front().group;
  GroupSummary group = {
      .job = first.job(),
      .name = first.name(),
      .key = first.key(),
      .epoch = first.epoch(),
      .members = {first.members().begin(), first.members().end()},
      .why_not_nccl = first.why_not_nccl()};
  std::map<int, Account> account_of_rank;
  std::map<std::tuple<bool, int64_t, int64_t>,
           std::vector<const v1::PendingCall*>>
      reports_of_call;
  std::vector<const v1::PendingCall*> alone;
  for (const Account& account : accounts) {
    const v1::GroupStatus& part = *account.group;
    if (part.has_error() && !group.error.has_value()) {
      group.error = part.error();
    }
    group.joiners = std::max(group.joiners, part.joiners());
    group.pending_count = std::max(group.pending_count, part.pending_count());
    group.cpu_calls = std::max(group.cpu_calls, part.cpu_calls());
    group.nccl_calls = std::max(group.nccl_calls, part.nccl_calls());
    group.delegate_calls =
        std::max(group.delegate_calls, part.delegate_calls());
    for (const int rank : part.local_ranks()) account_of_rank[rank] = account;
    for (const v1::PendingCall& call : part.pending()) {
      // A send and its recv are each a call of one replica alone.
      if (!call.concerns().empty()) {
        alone.push_back(&call);
        continue;
      }
      reports_of_call[{call.has_key(), call.key(), call.number()}].push_back(
          &call);
    }
  }
  for (const auto& [instance, reports] : reports_of_call) {
    group.pending.push_back(
        MergeCall(reports, account_of_rank, first, daemons));
  }
  for (const v1::PendingCall* call : alone) {
    group.pending.push_back(MergeCall({call}, account_of_rank, first, daemons));
  }
  std::stable_sort(group.pending.begin(), group.pending.end(),
                   [](const CallState& a, const CallState& b) {
                     return a.waited_seconds > b.waited_seconds;
                   });
  group.pending_count =
      std::max<int64_t>(group.pending_count, std::ssize(group.pending));
  return group;
}

std::vector<GroupSummary> MergeGroups(const std::vector<Answer>& daemons) {
  // A worker that was cut off may still be in an older epoch, which comes
  // later. Within an epoch, subgroups follow their parent.
  std::map<std::tuple<std::string, int64_t, bool, std::string, uint64_t>,
           std::vector<Account>>
      accounts_of_epoch;
  std::map<uint64_t, std::string> names;  // Workers may differ in these.
  for (const Answer& daemon : daemons) {
    if (!daemon.status.ok()) continue;
    std::set<std::string> jobs;
    for (const v1::GroupStatus& group : daemon.status->groups()) {
      const bool is_subgroup = !jobs.insert(group.job()).second;
      names.try_emplace(group.key(), group.name());
      accounts_of_epoch[{group.job(), -group.epoch(), is_subgroup,
                         names[group.key()], group.key()}]
          .push_back({&*daemon.status, &group});
    }
  }
  std::vector<GroupSummary> groups;
  groups.reserve(accounts_of_epoch.size());
  for (const auto& [epoch, accounts] : accounts_of_epoch) {
    groups.push_back(MergeGroup(accounts, daemons));
  }
  return groups;
}

// Names alone do not tell clusters apart: most are called "default".
std::string Identity(const v1::WorkerStatus& status) {
  std::string identity = status.cluster();
  for (const auto& peer : status.workers()) {
    absl::StrAppend(&identity, "\n", peer.address());
  }
  return identity;
}

// The cluster as one daemon describes it, before anyone is asked.
ClusterState Outline(const v1::WorkerStatus& status) {
  ClusterState cluster = {.name = status.cluster(),
                          .resolver_address = status.resolver_address()};
  bool resolver_alone = !cluster.resolver_address.empty();
  for (const auto& peer : status.workers()) {
    cluster.daemons.push_back({peer.task(), peer.address()});
    if (peer.address() == cluster.resolver_address) resolver_alone = false;
  }
  if (resolver_alone) {
    cluster.daemons.push_back({kResolverTask, cluster.resolver_address});
  }
  return cluster;
}

}  // namespace

absl::Status NotAsked() { return absl::UnknownError("It was not asked."); }

std::vector<ClusterState> MergeAnswers(absl::Span<const Answer> answers) {
  std::map<std::string, ClusterState> by_identity;
  std::map<std::string, const Answer*> by_address;
  for (const Answer& answer : answers) {
    by_address[answer.address] = &answer;
    if (!answer.status.ok()) continue;
    const auto [entry, is_new] =
        by_identity.try_emplace(Identity(*answer.status));
    if (is_new) entry->second = Outline(*answer.status);
    // By task, since the address that was asked may be spelled another way.
    for (Answer& daemon : entry->second.daemons) {
      if (daemon.task == answer.status->task()) daemon.status = answer.status;
    }
  }

  std::vector<ClusterState> clusters;
  std::set<std::string> placed;
  for (auto& [identity, cluster] : by_identity) {
    for (Answer& daemon : cluster.daemons) {
      placed.insert(daemon.address);
      const auto asked = by_address.find(daemon.address);
      if (daemon.status.ok() || asked == by_address.end()) continue;
      const absl::StatusOr<v1::WorkerStatus>& status = asked->second->status;
      daemon.status =
          status.ok()
              ? absl::FailedPreconditionError("Another daemon has its address.")
              : status.status();
    }
    cluster.groups = MergeGroups(cluster.daemons);
    clusters.push_back(std::move(cluster));
  }

  ClusterState strays;
  for (const Answer& answer : answers) {
    if (!answer.status.ok() && !placed.contains(answer.address)) {
      strays.daemons.push_back(answer);
    }
  }
  if (!strays.daemons.empty()) clusters.push_back(std::move(strays));
  return clusters;
}

}  // namespace muster::cli
