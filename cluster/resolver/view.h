// What workers and the resolver tell each other. Plain values;
// proto/muster/v1/resolver.proto is the same on the wire.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/spec/spec.h"

namespace muster::cluster {

// How many named jobs a cluster may have at once.
inline constexpr int kMaxJobs = 1024;
// Of a job, and of a member.
inline constexpr int kMaxJobNameBytes = 256;
inline constexpr int kMaxJobSize = kMaxWorkers * kMaxDevicesPerWorker;

// `kind` is "job" or "member". A name that passes is safe to print.
absl::Status ValidateName(absl::string_view kind, absl::string_view name);
// What stands for a job's name in frames. The job without one has 0.
uint64_t JobIdOf(absl::string_view job);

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
  std::string name;  // If it has chosen one.
};

// "worker:1 CPU:0, node-b, pid 4711", after any name that it has chosen.
std::string Describe(const Member& member, const ClusterSpec& spec);
// That name, or else one that no other replica of its daemon has had.
std::string NameOf(const Member& member, const ClusterSpec& spec);

// What a replica says of its job as it connects. A 0 says nothing. A job of
// which nobody says either size takes every device of the cluster.
struct Terms {
  bool operator==(const Terms&) const = default;

  int size = 0;
  int min_size = 0;
  std::optional<int> rank;
  // Whether the size and the rank are a launcher's. They then count only on a
  // cluster that has more devices than that.
  bool are_launchers = false;
};

// A job's membership for one epoch.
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
  std::string job;
  // Rises whenever a job starts under a name. 0 without a name.
  uint64_t run = 0;
  // As in the Terms with which it started.
  int size = 0;
  int min_size = 0;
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
    int min_size = 0;      // 0 for what its job's terms say.
    // The last epoch that it was in, and the steps that it saw committed.
    int64_t epoch = 0;
    int64_t committed = 0;
    // Those that it has made in that epoch, and still waits on.
    std::vector<JoinRequest> join_requests;
    std::string job;
    Terms terms;
    // The ranks of that epoch that it wants out of the next.
    std::vector<int> excluded;
    uint64_t run = 0;  // That epoch's.
  };

  Devices devices;
  std::vector<Replica> replicas;  // In order of device.
  // The newest that the worker knows of each job. Only in a connection's first
  // report.
  std::vector<std::shared_ptr<const View>> views;
  // So is this: ClusterStatus::devices, as an earlier resolver last gave it.
  std::vector<int> known_devices;
};

// Why a job has no next epoch yet, and how far subgroups have assembled.
struct JoinStatus {
  bool operator==(const JoinStatus&) const = default;

  std::string job;
  int joiners = 0;
  std::string missing;  // Each line starts with a newline and an indent.
  std::vector<int> missing_ranks;
  // One for each key that a member of the view with this key still asks for.
  std::vector<PendingGroup> pending_groups;
  uint64_t group_key = 0;
};

// What a worker hears from the resolver at every heartbeat.
struct ClusterStatus {
  bool operator==(const ClusterStatus&) const = default;

  std::vector<int> devices;  // By worker; 0 if nobody has heard from it.
  // Of the jobs that have replicas on that worker.
  std::vector<JoinStatus> jobs;
  // Why the resolver cannot reach etcd, while it cannot.
  std::string store_fault;
};

// The end of one request to join, other than by a view.
struct Rejection {
  Member member;
  absl::Status error;
};

// What the resolver sends.
using Announcement =
    std::variant<std::shared_ptr<const View>, ClusterStatus, Rejection>;

// What comes over the network must pass these before anything indexes by it.
absl::Status Validate(const Terms& terms);
absl::Status Validate(const View& view, const ClusterSpec& spec);
absl::Status Validate(const Report& report, int worker,
                      const ClusterSpec& spec);

// Daemons show signs of life this often.
inline absl::Duration HeartbeatInterval(const ClusterSpec& spec) {
  return spec.heartbeat_timeout / 5;
}

}  // namespace muster::cluster
