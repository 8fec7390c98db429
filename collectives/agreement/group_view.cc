#include "collectives/agreement/group_view.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "collectives/base/errors.h"
#include "collectives/base/text.h"

namespace muster::collectives {

void GroupView::Add(WorkerId id, std::string task, Member member) {
  auto worker = std::ranges::lower_bound(workers, id, {}, &Worker::id);
  member.worker = static_cast<int>(worker - workers.begin());
  if (worker == workers.end()) {
    worker = workers.insert(worker, {id, std::move(task)});
  } else if (worker->id != id) {
    worker = workers.insert(worker, {id, std::move(task)});
    for (Member& other : members) other.worker += other.worker >= member.worker;
  }
  member.local = worker->size();
  worker->ranks.push_back(size());
  by_world_rank.insert(
      std::ranges::lower_bound(by_world_rank, member.world_rank, {},
                               [this](int rank) { return ToWorld(rank); }),
      size());
  members.push_back(std::move(member));
}

int GroupView::FindWorker(WorkerId id) const {
  const auto found = std::partition_point(
      workers.begin(), workers.end(),
      [id](const Worker& worker) { return worker.id < id; });
  if (found == workers.end() || found->id != id) return -1;
  return static_cast<int>(found - workers.begin());
}

std::vector<int> GroupView::WorldRanks() const {
  std::vector<int> ranks;
  ranks.reserve(members.size());
  for (const Member& member : members)
    ranks.push_back(ToInt(member.world_rank));
  return ranks;
}

int GroupView::FromWorld(WorldRank rank) const {
  const auto found = std::ranges::lower_bound(
      by_world_rank, rank, {}, [this](int each) { return ToWorld(each); });
  return found != by_world_rank.end() && ToWorld(*found) == rank ? *found : -1;
}

std::vector<int> GroupView::MembersAmong(
    absl::Span<const int> world_ranks) const {
  std::vector<int> ranks;
  for (const int world_rank : world_ranks) {
    if (const int rank = FromWorld(WorldRank{world_rank}); rank >= 0)
      ranks.push_back(rank);
  }
  std::ranges::sort(ranks);
  return ranks;
}

int64_t GroupView::InlineLimit(int worker) const {
  return inline_bytes / num_workers() / workers[worker].size();
}

std::string GroupView::Describe(absl::Span<const int> ranks) const {
  if (ranks.size() == 1) {
    return absl::StrCat(FormatRanks(ranks), " (", members[ranks[0]].label, ")");
  }
  constexpr size_t kMostTasks = 4;
  std::vector<absl::string_view> tasks;
  for (const int rank : ranks) {
    const std::string& task = workers[members[rank].worker].task;
    if (tasks.size() <= kMostTasks && std::ranges::count(tasks, task) == 0)
      tasks.emplace_back(task);
  }
  if (tasks.size() > kMostTasks) {
    tasks.resize(kMostTasks);
    tasks.emplace_back("...");
  }
  return absl::StrCat(FormatRanks(ranks), " (", absl::StrJoin(tasks, ", "),
                      ")");
}

absl::Status GroupView::Blame(absl::StatusCode code, absl::string_view headline,
                              absl::Span<const int> ranks,
                              absl::string_view action) const {
  return Fault(code,
               absl::StrCat(headline, " in group \"", name,
                            "\": ", Describe(ranks), " ", action, "."),
               ranks);
}

absl::Status GroupView::BlameUnreachable(absl::Span<const int> ranks,
                                         absl::string_view why) const {
  return BlameLoss(
      ranks,
      absl::StrCat("cannot be reached, as ",
                   workers[members[ranks.front()].worker].task, " ", why));
}

absl::Status GroupView::BlameBadFrame(int worker,
                                      absl::string_view frame) const {
  return BlameLoss(RanksOn(worker),
                   absl::StrCat("cannot be trusted, as ", workers[worker].task,
                                " sent ", frame));
}

}  // namespace muster::collectives
