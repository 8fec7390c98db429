// The replicas' own library, which moves the tensors of checks, and what its
// aborts need of the daemons. A run's audit owns it.

#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <utility>

namespace muster::sim {

class Delegates {
 public:
  // A call is known by its epoch's group key, and its salt.
  using Call = std::pair<uint64_t, uint64_t>;

  void Launch(const Call& call) { ++launches_[call]; }
  int launches(const Call& call) { return launches_[call]; }

  // The replicas, by pid, that would still trust a kernel's end in that epoch.
  std::set<int>& trusting(uint64_t group_key) { return trusting_[group_key]; }

 private:
  std::map<Call, int> launches_;
  std::map<uint64_t, std::set<int>> trusting_;
};

}  // namespace muster::sim
