// The output of `muster status`, for people and as JSON. Pure functions.

#pragma once

#include <string>

#include "absl/types/span.h"
#include "client/cli/status/cluster_state.h"

namespace muster::cli {

std::string FormatStatusText(absl::Span<const ClusterState> clusters);

// One line.
std::string FormatStatusJson(absl::Span<const ClusterState> clusters);

}  // namespace muster::cli
