// A daemon's answer to GetStatus.

#ifndef MUSTER_SERVER_STATUS_REPORT_H_
#define MUSTER_SERVER_STATUS_REPORT_H_

#include "absl/time/time.h"
#include "cluster/resolver.h"
#include "muster/v1/status.pb.h"
#include "server/mesh.h"

namespace muster::server {

// Each adds to a status whose workers already have their tasks and addresses.
void DescribeResolver(const cluster::Resolver& resolver,
                      v1::WorkerStatus& status);
void DescribeWorker(const Mesh& mesh, absl::Time now, v1::WorkerStatus& status,
                    const v1::StatusRequest& request);

}  // namespace muster::server

#endif  // MUSTER_SERVER_STATUS_REPORT_H_
