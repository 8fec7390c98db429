// The clusters that launchers and schedulers describe in the environment. Pure
// functions. Each fills in the name, the workers, this task and the launch.

#ifndef MUSTER_CLUSTER_LAUNCHERS_H_
#define MUSTER_CLUSTER_LAUNCHERS_H_

#include "absl/status/statusor.h"
#include "cluster/discovery.h"
#include "cluster/environment.h"

namespace muster::cluster {

bool IsTorchrun(const Environment& environment);
absl::StatusOr<Discovery> ReadTorchrun(const Environment& environment);

bool IsOpenMpi(const Environment& environment);
absl::StatusOr<Discovery> ReadOpenMpi(const Environment& environment);

bool IsSlurm(const Environment& environment);
absl::StatusOr<Discovery> ReadSlurm(const Environment& environment);

bool IsKubernetes(const Environment& environment);
absl::StatusOr<Discovery> ReadKubernetes(const Environment& environment);

}  // namespace muster::cluster

#endif  // MUSTER_CLUSTER_LAUNCHERS_H_
