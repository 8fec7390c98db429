// A daemon's answer to GetStatus.

#pragma once

#include <cstdint>
#include <string>

#include "absl/time/time.h"
#include "cluster/resolver/resolver.h"
#include "muster/v1/status.pb.h"
#include "server/worker/node.h"

namespace muster::server {

// What any daemon says of itself and its cluster.
v1::WorkerStatus DescribeDaemon(const cluster::ClusterSpec& spec,
                                uint64_t incarnation,
                                const std::string& socket);

// Each adds to that.
void DescribeResolver(const cluster::Resolver& resolver,
                      v1::WorkerStatus& status);
// With `only`, the other jobs are left out, and their devices show as free.
void DescribeWorker(const Node& node, const Traffic& traffic, absl::Time now,
                    v1::WorkerStatus& status, const v1::StatusRequest& request,
                    const Job* only);

}  // namespace muster::server
