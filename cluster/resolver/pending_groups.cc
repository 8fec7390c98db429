#include "cluster/resolver/pending_groups.h"

#include <cstddef>
#include <utility>

namespace muster::cluster {
namespace {

// Past this many, the oldest key is forgotten and may be assembled anew.
constexpr size_t kMostSettled = 65536;

}  // namespace

std::vector<PendingGroup> PendingGroups::Update(
    const std::vector<Requester>& requesters) {
  std::map<int64_t, PendingGroup> by_key;
  for (const auto& [rank, join_request] : requesters) {
    PendingGroup& pending_group = by_key[join_request.key];
    const bool repeats =
        !pending_group.ranks.empty() && pending_group.ranks.back() == rank;
    if (repeats || pending_group.complete()) continue;
    pending_group.key = join_request.key;
    pending_group.ranks.push_back(rank);
    pending_group.sizes.push_back(join_request.size);
  }

  std::vector<PendingGroup> pending_groups;
  pending_groups.reserve(by_key.size());
  for (auto& [key, pending_group] : by_key) {
    if (const auto before = settled_.find(key); before != settled_.end()) {
      pending_group = before->second;
    } else if (pending_group.conflicts() || pending_group.complete()) {
      settled_[key] = pending_group;
      oldest_first_.push_back(key);
    }
    pending_groups.push_back(std::move(pending_group));
  }
  for (; oldest_first_.size() > kMostSettled; oldest_first_.pop_front()) {
    settled_.erase(oldest_first_.front());
  }
  return pending_groups;
}

}  // namespace muster::cluster
