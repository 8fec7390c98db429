// The cluster spec: which workers there are, in rank order, and the settings
// that they share. A plain value.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/spec/address.h"
#include "cluster/spec/devices.h"

namespace muster::cluster {

inline constexpr int kMaxWorkers = 1024;

struct Task {
  std::string job;
  int index = 0;

  // Takes "worker:1", "/job:worker/task:1", and "chief" for "chief:0". Only
  // "worker" needs its index.
  static absl::StatusOr<Task> Parse(absl::string_view text);

  // "worker:1".
  std::string ToString() const;

  // Whether tasks of this job are workers: "chief", "master" and "worker" are.
  bool InGroup() const;

  bool operator==(const Task&) const = default;
};

struct WorkerSpec {
  Task task;
  Address address;

  bool operator==(const WorkerSpec&) const = default;
};

// The resolver's values go into every view, so all workers cut tensors alike.
struct Tuning {
  static constexpr int64_t kMaxBytes = int64_t{1} << 20;

  // The most that one frame carries of a tensor: 16 B to kMaxBytes.
  int64_t segment_bytes = int64_t{512} << 10;
  // Tensors go inline, in the roll call, while their bytes times the number of
  // workers stay within this: 0 to kMaxBytes.
  int64_t inline_bytes = int64_t{256} << 10;
  // A group of more workers than this has its roll calls in a tree, where each
  // has up to this many children: 2 to kMaxWorkers.
  int fan_out = 8;

  bool operator==(const Tuning&) const = default;
};

// How daemons and their clients are protected. It says where secrets are, and
// holds none.
struct Security {
  // A folder with ca.crt, tls.crt and tls.key.
  std::string tls_dir;
  std::string token_file;
  // The same for etcd, if that has another authority. Only ca.crt is needed.
  std::string etcd_tls_dir;
  // Whether a daemon with neither may listen beyond loopback.
  bool insecure = false;
  // Who may use the Unix socket beside the daemon's user and root: names,
  // numbers, or "*" for anyone.
  std::vector<std::string> socket_users;

  bool operator==(const Security&) const = default;
};

struct EtcdMember {
  // Takes an address, which may follow "http://" or "https://".
  static absl::StatusOr<EtcdMember> Parse(absl::string_view text);
  // Takes them with commas or white space between them.
  static absl::StatusOr<std::vector<EtcdMember>> ParseAll(
      absl::string_view text);

  std::string ToString() const;

  bool operator==(const EtcdMember&) const = default;

  Address address;
  bool is_https = false;
};

struct ClusterSpec {
  std::string name = "default";
  // Never empty. The chief, if there is one, comes first.
  std::vector<WorkerSpec> workers;
  // Where the resolver runs alone. Without it, it runs in the first worker, or
  // with etcd in whichever is elected.
  std::optional<Address> resolver;
  std::vector<EtcdMember> etcd;
  // The task that the source says this process is. It may be outside the group.
  std::optional<Task> task;
  // Each worker's, unless it is started with others.
  Devices devices = 1;
  absl::Duration heartbeat_timeout = absl::Seconds(5);
  Tuning tuning;
  Security security;

  // A lone worker has nobody to take over from it.
  bool elects_resolver() const { return !etcd.empty() && workers.size() > 1; }
  // "etcd (node-a:2379, node-b:2379)".
  std::string DescribeEtcd() const;

  // The place of `wanted` in `workers`. The error lists the valid choices.
  absl::StatusOr<int> IndexOf(const Task& wanted) const;

  // The place in `workers` of this process: the task that `flag` names, or else
  // `task`, or else the only worker.
  absl::StatusOr<int> FindSelf(absl::string_view flag) const;

  // A hash of all that two daemons must agree on to work together: the name,
  // the workers, the resolver, etcd and the heartbeat timeout. It is the same
  // in every build and release.
  uint64_t Fingerprint() const;

  bool operator==(const ClusterSpec&) const = default;
};

}  // namespace muster::cluster
