// The output of `muster trace`: JSON in the Trace Event Format, which Perfetto
// opens. A pure function.

#pragma once

#include <string>

#include "absl/types/span.h"
#include "client/cli/status/cluster_state.h"

namespace muster::cli {

// A worker is a process, and each of its ranks in a group is a thread.
std::string FormatTraceEvents(absl::Span<const ClusterState> clusters);

}  // namespace muster::cli
