#include "client/cli/status/trace_timeline.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>
#include <utility>

namespace muster::cli {
namespace {

// Clocks drift, so only this many of the latest roll calls are compared.
constexpr size_t kMostLandmarks = 31;

// The group's key, the epoch, the call's number, and its explicit key.
using InstanceKey =
    std::tuple<uint64_t, int64_t, int64_t, std::optional<int64_t>>;

int64_t Micros(double seconds) { return std::llround(seconds * 1e6); }

// Nothing for a call that has no roll call of the whole group.
std::optional<InstanceKey> InstanceOf(const v1::RecentCall* call) {
  if (call == nullptr || !call->has_roll_call_seconds() ||
      (call->number() == 0 && !call->has_key())) {
    return std::nullopt;
  }
  return InstanceKey(
      call->group_key(), call->epoch(), call->number(),
      call->has_key() ? std::optional(call->key()) : std::nullopt);
}

// The instances that name two calls: those of a key that was used again.
std::set<InstanceKey> ReusedInstances(const ClusterState& cluster) {
  std::set<std::pair<InstanceKey, int>> seen;
  std::set<InstanceKey> reused;
  for (const Answer& daemon : cluster.daemons) {
    if (!daemon.status.ok()) continue;
    for (const v1::RecentCall& call : daemon.status->recent_calls()) {
      const std::optional<InstanceKey> instance = InstanceOf(&call);
      if (instance && !seen.emplace(*instance, call.rank()).second) {
        reused.insert(*instance);
      }
    }
  }
  return reused;
}

TracedCall Ended(const v1::RecentCall& record) {
  TracedCall call = {.job = record.job(),
                     .group = record.group(),
                     .epoch = record.epoch(),
                     .rank = record.rank(),
                     .title = record.title(),
                     .start = Micros(-record.started_seconds_ago()),
                     .ended = &record,
                     .site = record.site(),
                     .inputs = &record.inputs()};
  // From the answer, not the start, so that rounding keeps every order.
  const auto after = [&](double seconds) {
    return std::max(call.start, Micros(seconds - record.started_seconds_ago()));
  };
  call.end = after(record.seconds());
  if (record.has_roll_call_seconds()) {
    call.agreed = std::min(after(record.roll_call_seconds()), call.end);
  }
  return call;
}

// One worker knows only that another's replicas have not all come.
std::vector<int> MissingRanks(const ClusterState& cluster,
                              const v1::GroupStatus& part,
                              const v1::PendingCall& pending) {
  std::vector<int> ranks;
  for (const GroupSummary& group : cluster.groups) {
    if (group.key != part.key() || group.epoch != part.epoch()) continue;
    const auto call = std::find_if(
        group.pending.begin(), group.pending.end(),
        [&](const CallState& other) { return other.title == pending.title(); });
    if (call == group.pending.end()) continue;
    ranks = call->unknown;
    for (const auto& absent_rank : call->missing)
      ranks.push_back(absent_rank.rank);
  }
  std::sort(ranks.begin(), ranks.end());
  return ranks;
}

void AddPending(const ClusterState& cluster, const v1::GroupStatus& group,
                std::vector<TracedCall>& calls) {
  const auto& local = group.local_ranks();
  for (const v1::PendingCall& pending : group.pending()) {
    for (const int rank : pending.arrived()) {
      if (std::find(local.begin(), local.end(), rank) == local.end()) continue;
      TracedCall& call = calls.emplace_back(
          TracedCall{.job = group.job(),
                     .group = group.name(),
                     .epoch = group.epoch(),
                     .rank = rank,
                     .title = pending.title(),
                     .start = Micros(-pending.waited_seconds())});
      for (const v1::PendingCall::Callers& callers : pending.callers()) {
        if (std::ranges::count(callers.ranks(), rank) > 0)
          call.site = callers.site();
      }
      if (pending.inputs().contains(rank))
        call.inputs = &pending.inputs().at(rank);
      if (pending.moving()) continue;
      call.agreed = call.end;
      call.awaited = MissingRanks(cluster, group, pending);
    }
  }
}

// Puts one worker's calls, oldest first, on the clock of those before it.
class Aligner {
 public:
  explicit Aligner(const std::set<InstanceKey>& reused) : reused_(reused) {}

  void Align(std::vector<TracedCall>& calls) {
    const int64_t shift = ShiftOf(calls);
    for (TracedCall& call : calls) {
      call.start += shift;
      call.end += shift;
      if (call.agreed) *call.agreed += shift;
      const std::optional<InstanceKey> instance = InstanceOf(call.ended);
      if (instance && !reused_.contains(*instance)) {
        landmarks_.try_emplace(*instance, *call.agreed);
      }
    }
  }

 private:
  // Without a landmark, the answers count as given at the same moment.
  int64_t ShiftOf(const std::vector<TracedCall>& calls) const {
    std::vector<int64_t> gaps;
    for (auto call = calls.rbegin();
         call != calls.rend() && gaps.size() < kMostLandmarks; ++call) {
      const std::optional<InstanceKey> instance = InstanceOf(call->ended);
      if (!instance) continue;
      if (const auto known = landmarks_.find(*instance);
          known != landmarks_.end()) {
        gaps.push_back(known->second - *call->agreed);
      }
    }
    std::sort(gaps.begin(), gaps.end());
    return gaps.empty() ? 0 : gaps[gaps.size() / 2];
  }

  const std::set<InstanceKey>& reused_;
  std::map<InstanceKey, int64_t> landmarks_;
};

// The last to come is the rank that waited least. It is named only if that was
// under half as long, or the cause is the network or a rank that left no
// record.
void NameTheLast(const std::set<InstanceKey>& reused,
                 std::vector<TracedCall>& calls) {
  const auto wait = [](const TracedCall* call) {
    return call->ended->roll_call_seconds();
  };
  std::map<InstanceKey, std::vector<TracedCall*>> parts_of;
  for (TracedCall& call : calls) {
    const std::optional<InstanceKey> instance = InstanceOf(call.ended);
    if (instance && !reused.contains(*instance)) {
      parts_of[*instance].push_back(&call);
    }
  }
  for (const auto& [instance, parts] : parts_of) {
    const TracedCall* last = *std::ranges::min_element(parts, {}, wait);
    for (TracedCall* part : parts) {
      if (2 * wait(last) < wait(part)) part->awaited.assign(1, last->rank);
    }
  }
}

}  // namespace

std::vector<TracedCall> MakeTimeline(const ClusterState& cluster) {
  const std::set<InstanceKey> reused = ReusedInstances(cluster);
  Aligner aligner(reused);
  std::vector<TracedCall> timeline;
  for (int daemon = 0; daemon < std::ssize(cluster.daemons); ++daemon) {
    const absl::StatusOr<v1::WorkerStatus>& status =
        cluster.daemons[daemon].status;
    if (!status.ok()) continue;
    std::vector<TracedCall> calls;
    for (const v1::RecentCall& record : status->recent_calls()) {
      calls.push_back(Ended(record));
    }
    for (const v1::GroupStatus& group : status->groups()) {
      AddPending(cluster, group, calls);
    }
    aligner.Align(calls);
    for (TracedCall& call : calls) {
      call.daemon = daemon;
      timeline.push_back(std::move(call));
    }
  }
  NameTheLast(reused, timeline);
  std::ranges::stable_sort(timeline, {}, &TracedCall::start);
  return timeline;
}

}  // namespace muster::cli
