// What follows from the terms of the replicas that are to make an epoch. Pure
// functions.

#pragma once

#include <vector>

#include "absl/status/status.h"
#include "cluster/resolver/view.h"

namespace muster::cluster {

// A replica of one job, with its terms as they count on this cluster.
struct Candidate {
  const Member& member() const { return replica->member; }

  const Report::Replica* replica = nullptr;
  Terms terms;
  int rank = -1;  // In the newest view.
  bool waiting = false;
};

// In the order of workers, and then of devices.
using Candidates = std::vector<Candidate>;

// Why some candidates cannot be in one job.
struct Conflict {
  absl::Status error;  // INVALID_ARGUMENT.
  Candidates parties;
};

// The size that any of them gives, and the least min_size.
Terms JointTerms(const Candidates& candidates);

// These two return an OK error if there is none. The first is about sizes that
// differ or a rank beyond them, and the second about a rank or a name that is
// claimed twice.
Conflict CompareSizes(const Candidates& candidates, const ClusterSpec& spec);
Conflict CompareClaims(const Candidates& candidates, const ClusterSpec& spec);

// Those that have given a rank get it, and the others fill the gaps. If there
// are too few for that, the given ranks keep their order.
Candidates InOrderOfRank(Candidates candidates);

}  // namespace muster::cluster
