// `muster doctor`'s checks of etcd.

#pragma once

#include "client/cli/doctor/findings.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/environment.h"
#include "cluster/spec/spec.h"

namespace muster::cli {

// Reads a key of the cluster's from each member. It writes nothing.
void CheckEtcd(const cluster::ClusterSpec& spec,
               const cluster::Environment& environment,
               const cluster::Credentials& credentials, Findings& findings);

}  // namespace muster::cli
