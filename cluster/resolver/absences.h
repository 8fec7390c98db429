// Says whom a job's next epoch waits for. A pure function.

#pragma once

#include "absl/strings/string_view.h"
#include "cluster/resolver/census.h"
#include "cluster/resolver/terms.h"

namespace muster::cluster {

// Fills in JoinStatus::missing and its ranks. `live` are the job's replicas,
// and `view` is null for a job that has yet to start.
void DescribeAbsences(const Census& census, const Terms& terms,
                      const View* view, const Candidates& live,
                      JoinStatus& status);

}  // namespace muster::cluster
