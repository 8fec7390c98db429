// The cluster that a pod belongs to, in a StatefulSet, an Indexed Job, a JobSet
// or a LeaderWorkerSet. It goes by the pod's name, its variables and its hosts
// file, and does not call the API server. Thread-safe.

#pragma once

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "cluster/discovery/discovery.h"
#include "cluster/spec/environment.h"

namespace muster::cluster {

bool IsKubernetes(const Environment& environment);
absl::StatusOr<Discovery> ReadKubernetes(const Environment& environment);

// The same, with `hosts` in place of the text of /etc/hosts.
absl::StatusOr<Discovery> ReadPod(const Environment& environment,
                                  absl::string_view hosts);

}  // namespace muster::cluster
