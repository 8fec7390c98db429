// What workers and the resolver tell each other. Plain values;
// proto/muster/v1/resolver.proto is the same on the wire.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

// What decides whether NCCL can join a GPU to others.
struct GpuInfo {
  bool operator==(const GpuInfo&) const = default;

  int index = 0;
  // Equal for two that NCCL would take for one GPU.
  std::string identity;
  int nccl_version = 0;  // 0 if the worker has no NCCL.
};

struct Member {
  bool SameReplicaAs(const Member& other) const {
    return worker == other.worker && device == other.device &&
           worker_incarnation == other.worker_incarnation &&
           incarnation == other.incarnation;
  }
  bool operator==(const Member&) const = default;

  int worker = 0;  // A place in ClusterSpec::workers.
  uint64_t worker_incarnation = 0;
  int device = 0;
  uint64_t incarnation = 0;
  // Counts the replica's requests to join, so that a view answers just one.
  int64_t ticket = 0;
  std::string host;
  int pid = 0;
  std::optional<GpuInfo> gpu;
};

// "worker:1 CPU:0, node-b, pid 4711".
std::string Describe(const Member& member, const ClusterSpec& spec);

// The group's membership for one epoch.
struct View {
  // The rank of the member on this device, or -1.
  int RankAt(int worker, int device) const;
  // Whether it takes the place of `other`, which may be null. Two resolvers in
  // turn may each grant an epoch of one number, of which only the later can
  // run.
  bool Supersedes(const View* other) const;

  uint64_t group_key = 0;
  int64_t epoch = 0;
  std::vector<Member> members;  // By rank.
  int64_t committed = 0;
  Tuning tuning;
};

// A replica's wish to be in the subgroup of this key and size.
struct JoinRequest {
  bool operator==(const JoinRequest&) const = default;

  int64_t key = 0;
  int size = 0;
};

// How many one replica may wait on at once.
inline constexpr int kMaxJoinRequests = 256;

// The replicas that have asked for a key, in order of rank, and the size that
// each gave.
struct PendingGroup {
  bool operator==(const PendingGroup&) const = default;
  bool conflicts() const;
  bool complete() const;

  int64_t key = 0;
  std::vector<int> ranks;
  std::vector<int> sizes;
};

// A worker's whole state, as far as the resolver cares.
struct Report {
  struct Replica {
    bool operator==(const Replica&) const = default;

    Member member;
    bool waiting = false;  // In connect or reform.
    int min_size = 0;      // 0 for every configured replica.
    // The last epoch that it was in, and the steps that it saw committed.
    int64_t epoch = 0;
    int64_t committed = 0;
    // Those that it has made in that epoch, and still waits on.
    std::vector<JoinRequest> join_requests;
  };

  Devices devices;
  std::vector<Replica> replicas;  // In order of device.
  // The newest view that the worker knows. Only in a connection's first report.
  std::shared_ptr<const View> view;
};

// Why there is no next epoch yet, and how far subgroups have assembled.
struct JoinStatus {
  bool operator==(const JoinStatus&) const = default;

  std::vector<int> devices;  // By worker; 0 if it has never reported.
  int joiners = 0;
  std::string missing;  // Each line starts with a newline and an indent.
  std::vector<int> missing_ranks;
  // One for each key that a member of the view with this key still asks for.
  std::vector<PendingGroup> pending_groups;
  uint64_t group_key = 0;
};

// What comes over the network must pass these before anything indexes by it.
absl::Status Validate(const View& view, const ClusterSpec& spec);
absl::Status Validate(const Report& report, int worker,
                      const ClusterSpec& spec);

// Daemons show signs of life this often.
inline absl::Duration HeartbeatInterval(const ClusterSpec& spec) {
  return spec.heartbeat_timeout / 5;
}

}  // namespace muster::cluster
