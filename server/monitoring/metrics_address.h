// Where a daemon serves its metrics, if it does.

#pragma once

#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "cluster/spec/address.h"
#include "cluster/spec/environment.h"
#include "cluster/spec/spec.h"

namespace muster::server {

struct MetricsFlags {
  // "[HOST:]PORT". Empty leaves it to MUSTER_METRICS.
  std::string address;
  // Allows a host beyond loopback, as MUSTER_INSECURE_METRICS=1 does.
  bool insecure = false;
};

// `index` is as in DaemonConfig. The error names the flag or the variable.
absl::StatusOr<std::optional<cluster::Address>> ChooseMetricsAddress(
    const MetricsFlags& flags, const cluster::Environment& environment,
    const cluster::ClusterSpec& spec, int index);

}  // namespace muster::server
