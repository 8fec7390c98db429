// Cluster files: YAML or JSON, of which any TF_CONFIG document is one.
// docs/cluster-file.md describes the format.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

// Errors start with `origin` and, where there is one, the line at fault.
absl::StatusOr<ClusterSpec> ParseClusterFile(absl::string_view bytes,
                                             absl::string_view origin);

// False for a TF_CONFIG that says no more than one that is not set.
bool SaysAnything(absl::string_view bytes);

// A file may leave the workers to another source, and give only settings.
bool HoldsOnlySettings(absl::string_view bytes);
absl::StatusOr<ClusterSpec> ParseSettings(absl::string_view bytes,
                                          absl::string_view origin,
                                          ClusterSpec spec);

// Makes paths that are relative to the cluster file at `path` absolute.
void AnchorPaths(const std::string& path, Security& security);

// Text that ParseClusterFile turns back into `spec`.
std::string FormatClusterFile(const ClusterSpec& spec);

}  // namespace muster::cluster
