#include "collectives/group/subgroup.h"

#include <algorithm>
#include <limits>
#include <set>
#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "collectives/agreement/mismatch.h"
#include "collectives/base/errors.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"

namespace muster::collectives {

Submission CreationOf(const Opening& opening, const Site& site) {
  // With a key, so that the subgroup's first call is its number 1.
  return {.descriptor = {.collective = Collective::kSubgroup, .site = site},
          .key = std::numeric_limits<int64_t>::min(),
          .group = opening.key};
}

bool IsCreation(const Frame::Body& body) {
  const auto* row = std::get_if<Row>(&body);
  return row != nullptr && !row->descriptors.empty() &&
         row->descriptors.front()->collective == Collective::kSubgroup;
}

absl::Status RepairRanks(const GroupView& parent, WorldRank caller,
                         bool keeps_order, std::vector<int>& ranks) {
  absl::Status status;
  const auto in_parent = [&](int rank) {
    return parent.FromWorld(WorldRank{rank});
  };
  if (std::erase_if(ranks, [&](int rank) { return in_parent(rank) < 0; }) > 0) {
    status = Invalid("a subgroup takes different ranks from 0 to ",
                     parent.size() - 1, ", but another was given");
  }
  if (std::count(ranks.begin(), ranks.end(), ToInt(caller)) == 0) {
    status.Update(Invalid("a subgroup's ranks must include the caller's own, ",
                          parent.FromWorld(caller)));
    ranks.push_back(ToInt(caller));
  }
  if (!keeps_order) std::ranges::sort(ranks, {}, in_parent);
  std::set<int> seen;
  std::erase_if(ranks, [&](int rank) {
    if (seen.insert(rank).second) return false;
    status.Update(Invalid("a subgroup takes different ranks, but ",
                          in_parent(rank), " was given twice"));
    return true;
  });
  return status;
}

GroupView ViewOfSubgroup(const GroupView& world, const GroupView& parent,
                         const std::vector<int>& ranks,
                         absl::string_view name) {
  GroupView view{.name = name.empty() ? absl::StrCat(FormatRanks(ranks), " of ",
                                                     world.name)
                                      : Printable(name, kMaxNameBytes),
                 .parent = &parent,
                 .epoch = world.epoch,
                 .segment_bytes = world.segment_bytes,
                 .inline_bytes = world.inline_bytes,
                 .fan_out = world.fan_out,
                 .shared_cores = world.shared_cores};
  for (const int rank : ranks) {
    const GroupView::Worker& worker = world.workers[world.members[rank].worker];
    GroupView::Member member = world.members[rank];
    member.label = absl::StrCat(world.name, " rank ", rank, ", ", member.label);
    view.Add(worker.id, worker.task, std::move(member));
  }
  view.self = view.FindWorker(world.local().id);
  return view;
}

absl::Status ExplainRefusal(const GroupView& view, WorldRank rank,
                            const absl::Status& reason) {
  return ErrorWithFindings(
      reason.code(),
      absl::StrCat(absl::IsResourceExhausted(reason) ? "Limit exceeded in "
                                                     : "Bad argument in ",
                   Title(view, CreationOf({}).descriptor, {}), "."),
      view, {{view.FromWorld(rank), true, std::string(reason.message())}});
}

}  // namespace muster::collectives
