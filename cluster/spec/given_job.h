// A job that the caller describes itself, as the PyTorch backend does from its
// store. What launchers have left in the environment must then be ignored, in
// this process and in the daemon that it starts.

#ifndef MUSTER_CLUSTER_SPEC_GIVEN_JOB_H_
#define MUSTER_CLUSTER_SPEC_GIVEN_JOB_H_

namespace muster::cluster {

// It lists the names of the caller's variables, with commas between them. While
// it is set, an Environment shows only those and muster's own settings.
inline constexpr char kGivenVariables[] = "MUSTER_GIVEN_VARIABLES";

}  // namespace muster::cluster

#endif  // MUSTER_CLUSTER_SPEC_GIVEN_JOB_H_
