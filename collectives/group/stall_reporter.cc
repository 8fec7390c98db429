#include "collectives/group/stall_reporter.h"

#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <utility>

#include "absl/strings/str_cat.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"

namespace muster::collectives {
namespace {

using Wait = StallReport::Wait;

constexpr size_t kMostWaits = 16;
constexpr size_t kMostFrames = 12;
// A sound worker has at most one query open for each of its groups.
constexpr size_t kMostQueries = size_t{16} * kMaxSubgroups;

Instance InstanceInQuery(const Call& call) {
  return call.partner ? StallQuery::kUnmade : call.instance;
}

// It names its group, unless that is the one that asks.
std::string DescribeCall(const MadeCall& call, uint64_t asking_group) {
  if (call.group_key == asking_group) return call.summary.TitleAndSite();
  return absl::StrCat(call.summary.Title(), " of group \"", call.group, "\"",
                      call.summary.site().At());
}

// Completes "it waits ...".
std::string DescribeWait(const OpenCall& open, uint64_t asking_group) {
  const GroupView& view = open.group->view();
  const Descriptor& descriptor = open.descriptor();
  if (descriptor.collective == Collective::kSubgroup) {
    return absl::StrCat("to make the subgroup \"", view.name, "\", with world ",
                        FormatRanks(view.WorldRanks()), descriptor.site.At());
  }
  return "in " + DescribeCall(open.AsMade(), asking_group);
}

Wait WaitOf(const OpenCall& open, uint64_t asking_group, absl::Time now) {
  const Call& call = *open.call;
  return {.group_key = open.group->view().key,
          .instance = InstanceInQuery(call),
          .text = DescribeWait(open, asking_group),
          .kind = call.missing_rows == 0 ? Wait::For::kTransfer
                  : call.partner == kAll ? Wait::For::kAnyOf
                                         : Wait::For::kAllOf,
          .age = now - open.participant().arrived};
}

std::vector<int> MissingIn(const OpenCall& open) {
  const GroupView& view = open.group->view();
  const Call& call = *open.call;
  std::vector<int> ranks;
  for (int rank = 0; rank < view.size() && call.missing_rows > 0; ++rank) {
    if (call.table[rank] == nullptr && call.Concerns(rank) &&
        open.group->departures().Find(rank) == nullptr) {
      ranks.push_back(ToInt(view.ToWorld(rank)));
    }
  }
  return ranks;
}

// A call waits for the earlier ones of its queue, so the oldest stands for all.
// Those that are awaited come first.
std::vector<Wait> WaitsOf(absl::Span<const OpenCall> open,
                          uint64_t asking_group, const Instance& asked_of,
                          absl::Time now) {
  using Queue = std::tuple<const GroupState*, bool, std::optional<int64_t>,
                           std::optional<int>>;
  std::map<Queue, size_t> places;
  std::vector<std::pair<const OpenCall*, bool>> oldest;
  for (const OpenCall& each : open) {
    const Call& call = *each.call;
    const Queue queue = {each.group, call.missing_rows == 0, call.instance.key,
                         call.partner};
    const auto [place, is_new] = places.try_emplace(queue, oldest.size());
    if (is_new) oldest.emplace_back(&each, false);
    auto& [call_of_queue, awaited] = oldest[place->second];
    if (!each.participant().buffers->Awaited()) continue;
    // Sends and Recvs of different tags do not wait for each other.
    if (!std::exchange(awaited, true) && call.partner) call_of_queue = &each;
  }
  std::stable_partition(oldest.begin(), oldest.end(),
                        [](const auto& entry) { return entry.second; });
  std::vector<Wait> waits;
  for (const auto& [each, awaited] : oldest) {
    const GroupView& view = each->group->view();
    const bool is_surplus = waits.size() >= kMostWaits;
    // With a tree, nothing else shows that the replica has made the call.
    if (is_surplus &&
        (each->call->partner || view.num_workers() <= view.fan_out))
      continue;
    Wait& wait = waits.emplace_back(WaitOf(*each, asking_group, now));
    wait.awaited = awaited;
    // The asker knows whom it lacks, which in a large group is nearly everyone.
    const bool is_asked_of = view.key == asking_group && !each->call->partner &&
                             wait.instance == asked_of;
    if (!is_surplus && !is_asked_of) wait.ranks = MissingIn(*each);
  }
  return waits;
}

// Completes "rank 2 ...", if the replica holds up this call and so those behind
// it.
std::string StallIn(const OpenCall& open, absl::Time now) {
  const CallBuffers& buffers = *open.participant().buffers;
  const int local = open.group->view().LocalOf(open.rank);
  if (open.call->engine == EngineKind::kDelegate &&
      open.group->watchers().IsFrozen(local)) {
    return absl::StrCat("has made ",
                        TitleAndSite(open.descriptor(), open.call->instance),
                        buffers.progress() == Progress::kNone
                            ? ", but has not launched it, and is frozen"
                            : ", but is frozen");
  }
  if (!buffers.Stalled(now)) return "";
  return open.descriptor().on_gpu
             ? "has made the call, but its CUDA stream has not got that far, "
               "or it is frozen"
             : "has stopped passing its tensors, and may be frozen";
}

bool OwesLaunch(const OpenCall& open) {
  return open.call->engine == EngineKind::kDelegate &&
         open.participant().buffers->progress() == Progress::kNone;
}

}  // namespace

void StallReporter::Ask(WorkerId from, uint64_t group_key,
                        const StallQuery& query, absl::Time now) {
  if (queries_.size() == kMostQueries) queries_.pop_front();
  queries_.push_back({query, from, group_key, now});
  if (query.id == StallQuery::kProbe) return;
  for (const WorldRank replica : Replicas()) context_.stacks.Ask(replica, now);
}

std::vector<StallReporter::Answer> StallReporter::TakeAnswers(Groups groups,
                                                              absl::Time now) {
  std::vector<Answer> answers;
  std::erase_if(queries_, [&](const Query& query) {
    std::optional<StallReport> report = Report(query, groups, now);
    if (!report) return false;
    answers.push_back({query.from, query.group_key, *std::move(report)});
    return true;
  });
  return answers;
}

std::vector<WorldRank> StallReporter::Replicas() const {
  std::vector<WorldRank> replicas;
  for (const int rank : world_.view().RanksOn(world_.view().self)) {
    if (world_.departures().Find(rank) == nullptr)
      replicas.push_back(WorldRank{rank});
  }
  return replicas;
}

std::optional<StallReport> StallReporter::Report(const Query& query,
                                                 Groups groups,
                                                 absl::Time now) const {
  StallReport report{.id = query.id};
  if (query.id == StallQuery::kProbe) return report;
  std::vector<std::pair<WorldRank, Stack>> stacks;
  for (const WorldRank replica : Replicas()) {
    std::optional<Stack> stack =
        context_.stacks.Find(replica, query.asked, now);
    if (!stack) return std::nullopt;
    stacks.emplace_back(replica, *std::move(stack));
  }
  const auto group = std::ranges::find_if(groups, [&](const GroupState* each) {
    return each->view().key == query.group_key;
  });
  report.no_such_group = group == groups.end();
  for (const GroupState* each : groups) {
    if (const int64_t tables = each->exchange().relayed(); tables > 0)
      report.relayed[each->view().key] = tables;
  }
  for (const auto& [replica, stack] : stacks) {
    report.replicas.push_back(Describe(replica, stack, query,
                                       report.no_such_group ? nullptr : *group,
                                       groups, now));
  }
  return report;
}

StallReport::Replica StallReporter::Describe(
    WorldRank replica, const Stack& stack, const Query& query,
    const GroupState* group, Groups groups, absl::Time now) const {
  const std::vector<OpenCall> open = OpenCallsOf(replica, groups);
  const int rank = group != nullptr ? group->view().FromWorld(replica) : -1;
  StallReport::Replica entry{
      .rank = replica,
      .absent = rank < 0 ||
                group->exchange().IsAbsent(group->view().LocalOf(rank), query),
      .waits = WaitsOf(open, query.group_key, query.instance, now),
      .told = last_errors_.Of(replica),
      .stopped = stack.state == Stack::State::kStopped};
  for (const OpenCall& each : open) {
    const bool is_asked_of =
        each.group == group && InstanceInQuery(*each.call) == query.instance;
    if (is_asked_of && !entry.absent && entry.call.empty())
      entry.call = TitleAndSite(each.descriptor(), each.call->instance);
    std::string stall = StallIn(each, now);
    // A host runs ahead of its GPU, so a later call that it has yet to launch
    // may be held up by this one.
    if (stall.empty() && is_asked_of && OwesLaunch(each))
      stall = "has made the call, but has not launched it";
    if (stall.empty()) continue;
    if (entry.stall.empty() ||
        (each.group == group && entry.stalled_in != query.group_key)) {
      entry.stall = std::move(stall);
      entry.stalled_in = each.group->view().key;
    }
  }

  // One rank that waits is enough to compare the absent with.
  const GroupView& world = world_.view();
  if (entry.absent || query.from == world.local().id) {
    for (const MadeCall& call :
         LastCallsOf(replica, groups, open, context_.recorder)) {
      entry.recent.push_back(DescribeCall(call, query.group_key));
      entry.idle = now - call.started;
    }
  }
  const bool is_blocked = !entry.waits.empty() && entry.waits.front().awaited;
  if (std::string summary = stack.Summary();
      !summary.empty() &&
      (!is_blocked || entry.stopped || !entry.stall.empty())) {
    entry.place = stack.Lines(kMostFrames);
    entry.place.insert(entry.place.begin(), std::move(summary));
  }
  return entry;
}

}  // namespace muster::collectives
