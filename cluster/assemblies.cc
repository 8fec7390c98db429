#include "cluster/assemblies.h"

#include <cstddef>
#include <utility>

namespace muster::cluster {
namespace {

// Past this many, the oldest key is forgotten and may be assembled anew.
constexpr size_t kMostSettled = 65536;

}  // namespace

std::vector<Assembly> Assemblies::Update(
    const std::vector<Claimant>& claimants) {
  std::map<int64_t, Assembly> by_key;
  for (const auto& [rank, claim] : claimants) {
    Assembly& assembly = by_key[claim.key];
    const bool repeats =
        !assembly.ranks.empty() && assembly.ranks.back() == rank;
    if (repeats || assembly.complete()) continue;
    assembly.key = claim.key;
    assembly.ranks.push_back(rank);
    assembly.sizes.push_back(claim.size);
  }

  std::vector<Assembly> assemblies;
  assemblies.reserve(by_key.size());
  for (auto& [key, assembly] : by_key) {
    if (const auto before = settled_.find(key); before != settled_.end()) {
      assembly = before->second;
    } else if (assembly.conflicts() || assembly.complete()) {
      settled_[key] = assembly;
      oldest_first_.push_back(key);
    }
    assemblies.push_back(std::move(assembly));
  }
  for (; oldest_first_.size() > kMostSettled; oldest_first_.pop_front()) {
    settled_.erase(oldest_first_.front());
  }
  return assemblies;
}

}  // namespace muster::cluster
