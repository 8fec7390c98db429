// The keys of a cluster file that say who is where: `cluster`, `resolver` and
// `task`. A pure function.

#pragma once

#include "absl/status/statusor.h"
#include "cluster/file/document.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

// A spec with the workers, resolver and task in `root`, and default settings.
absl::StatusOr<ClusterSpec> ReadJobTable(const Node& root);

// Whether `root` says anything of workers, a resolver or a task. Keys that hold
// null or {} do not.
bool HasJobTable(const Node& root);

}  // namespace muster::cluster
