// Finds the cluster that a process belongs to. docs/discovery.md gives the
// sources and their order. It reads local files at most, and looks up no name.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cluster/resolver/registry.h"
#include "cluster/spec/environment.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

inline constexpr int kDefaultPort = 7070;
// The source when there is none: one worker, on loopback.
inline constexpr char kDefaultSource[] = "default";

// Where a launcher, such as srun, mpirun or torchrun, has put this process.
struct Launch {
  bool on_one_host() const { return local_size == size; }

  // The same for all of its processes, and through their restarts.
  std::string id;
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  // Whether the ranks on each host are known to follow each other.
  bool consecutive = false;
  // The same for this job's processes on this host, and for no others there.
  std::string host_key;
  // Whether the launcher lists no hosts, so that workers must enroll with the
  // first. Until then the spec has only that one's address, and may lack
  // workers.
  bool enrolls = false;
  // This host's, if they must and this process can tell. Its address has the
  // first worker's host in place of its own.
  std::optional<Enrollment> enrollment;
};

struct Discovery {
  // The place of this process in spec.workers: the task in MUSTER_TASK, or else
  // in the source, or else the only worker, or the only one on this host.
  absl::StatusOr<int> FindSelf(const Environment& environment) const;

  // A cluster file's path, "TF_CONFIG", a launcher's name, "Kubernetes" or
  // kDefaultSource.
  std::string source;
  // Sources that are there too, and come later in the order.
  std::vector<std::string> overruled;
  ClusterSpec spec;
  std::optional<Launch> launch;
};

// The flags that musterd and the commands share.
struct ClusterFlags {
  // This process's environment, with each flag that was given in place of its
  // variable.
  Environment ToEnvironment() const;

  std::string cluster;
  std::string task;
  Security security;
};

// Puts MUSTER_ETCD, if it is set, in place of the spec's own. Discover does.
absl::Status ChooseEtcd(const Environment& environment, ClusterSpec& spec);

absl::StatusOr<Discovery> Discover(const Environment& environment);

}  // namespace muster::cluster
