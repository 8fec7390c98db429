// What a daemon is to do, from its flags, the environment and the cluster's
// source. Plain values.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cluster/discovery/discovery.h"
#include "cluster/etcd/etcd_connection.h"
#include "cluster/security/credentials.h"
#include "cluster/security/socket_acl.h"
#include "cluster/spec/address.h"
#include "cluster/spec/spec.h"
#include "server/codec/contacts.h"
#include "server/monitoring/metrics_address.h"

namespace muster::server {

struct DaemonFlags : cluster::ClusterFlags {
  std::string devices;
  std::string listen;
  std::string socket;
  MetricsFlags metrics;
  std::string dump_dir;
};

struct DaemonConfig {
  // Where it reaches itself. The address that others know it by may not lead
  // here from here.
  cluster::Address OwnAddress() const {
    return {listen.IsWildcard() ? "127.0.0.1" : listen.host, listen.port};
  }

  // For the log: the task, as far as it is known.
  std::string name;
  cluster::ClusterSpec spec;
  // A place in spec.workers, or kResolverIndex for a resolver that runs alone.
  int index = 0;
  // Set, with its enrollment, if the workers and the index are yet to be learnt
  // from the first worker.
  std::optional<cluster::Launch> launch;
  // Whether a launcher has described the cluster.
  bool has_launcher = false;
  cluster::Address listen;
  // Where it tells its peers that it listens. The worker is not filled in.
  Contact contact;
  // Empty for the name that follows from the daemon's address.
  std::string socket;
  cluster::Credentials credentials;
  cluster::SocketAcl acl;
  std::vector<cluster::EtcdConnection> etcd;
  std::optional<cluster::Address> metrics;
  std::string dump_dir;  // Empty for no dumps.
};

absl::StatusOr<DaemonConfig> Configure(const DaemonFlags& flags);

}  // namespace muster::server
