// The clusters that launchers and schedulers describe in the environment. Each
// reader fills in the name, the workers, this task and the launch. Thread-safe.

#pragma once

#include <optional>

#include "absl/status/statusor.h"
#include "cluster/discovery/discovery.h"
#include "cluster/spec/environment.h"

namespace muster::cluster {

bool IsTorchrun(const Environment& environment);
absl::StatusOr<Discovery> ReadTorchrun(const Environment& environment);

bool IsDeepSpeed(const Environment& environment);
absl::StatusOr<Discovery> ReadDeepSpeed(const Environment& environment);

bool IsOpenMpi(const Environment& environment);
absl::StatusOr<Discovery> ReadOpenMpi(const Environment& environment);

// The mpiexec of MPICH and of Intel MPI.
bool IsHydra(const Environment& environment);
absl::StatusOr<Discovery> ReadHydra(const Environment& environment);

bool IsSlurm(const Environment& environment);
absl::StatusOr<Discovery> ReadSlurm(const Environment& environment);

// The id, the ranks and the sizes alone, from the innermost of those, for when
// another source lists the workers. Nothing if they cannot be made out.
std::optional<Launch> FindLaunch(const Environment& environment);

}  // namespace muster::cluster
