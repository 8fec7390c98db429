// How the resolver finds the members of subgroups that are given only by a key
// and a size. It lasts for one epoch. Thread-compatible.
//
// Replicas repeat a claim until they are answered or give up, so an unsettled
// key needs no memory. A settled one is remembered for those who come late.

#ifndef MUSTER_CLUSTER_ASSEMBLIES_H_
#define MUSTER_CLUSTER_ASSEMBLIES_H_

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "cluster/view.h"

namespace muster::cluster {

class Assemblies {
 public:
  struct Claimant {
    int rank = 0;
    Claim claim;
  };

  // Takes all claims that stand, in order of rank, and returns what has become
  // of their keys.
  std::vector<Assembly> Update(const std::vector<Claimant>& claimants);

 private:
  std::map<int64_t, Assembly> settled_;
  std::deque<int64_t> oldest_first_;
};

}  // namespace muster::cluster

#endif  // MUSTER_CLUSTER_ASSEMBLIES_H_
