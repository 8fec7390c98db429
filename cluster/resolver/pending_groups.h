// How the resolver finds the members of subgroups that are given only by a key
// and a size. It lasts for one epoch. Thread-compatible.
//
// Replicas repeat a request until they are answered or give up, so an unsettled
// key needs no memory. A settled one is remembered for those who come late.

#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <vector>

#include "cluster/resolver/view.h"

namespace muster::cluster {

class PendingGroups {
 public:
  struct Requester {
    int rank = 0;
    JoinRequest join_request;
  };

  // Takes all requests that stand, in order of rank, and returns what has
  // become of their keys.
  std::vector<PendingGroup> Update(const std::vector<Requester>& requesters);

 private:
  std::map<int64_t, PendingGroup> settled_;
  std::deque<int64_t> oldest_first_;
};

}  // namespace muster::cluster
