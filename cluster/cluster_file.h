// Cluster files: YAML or JSON, of which any TF_CONFIG document is one.
// docs/cluster-file.md describes the format.

#ifndef MUSTER_CLUSTER_CLUSTER_FILE_H_
#define MUSTER_CLUSTER_CLUSTER_FILE_H_

#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cluster/spec.h"

namespace muster::cluster {

// Errors start with `origin` and, where there is one, the line at fault.
absl::StatusOr<ClusterSpec> ParseClusterFile(absl::string_view bytes,
                                             absl::string_view origin);

// `path` may also name a pipe.
absl::StatusOr<ClusterSpec> ReadClusterFile(const std::string& path);

// Text that ParseClusterFile turns back into `spec`.
std::string FormatClusterFile(const ClusterSpec& spec);

}  // namespace muster::cluster

#endif  // MUSTER_CLUSTER_CLUSTER_FILE_H_
