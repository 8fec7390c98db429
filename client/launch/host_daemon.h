// The daemon of a process that was given no address, but is part of a job: one
// for each host, which the first process to need it starts, and which exits
// after the last. Thread-safe.

#pragma once

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "cluster/spec/environment.h"

namespace muster::client {

struct HostDaemon {
  // FAILED_PRECONDITION if a group of `size` has no room for all of the job.
  absl::Status CheckSize(int size) const;
  // Says on stderr if the group has a rank for each of the job's processes, and
  // this one's is not the launcher's.
  void WarnIfRenumbered(int group_rank, int size) const;

  // As in ConnectOptions.
  std::string address;
  // The device and the rank that a launcher meant for this process, if one did.
  std::string device;
  std::optional<int> rank;
  // The number of processes that the launcher started.
  int job_size = 1;
  // Which variable says so, if muster does not know that launcher.
  std::string job_evidence;
  // If set, the daemon is kept by this, and not by the process.
  std::shared_ptr<void> lease;
};

// Returns nothing if the process is on its own. It is an error if the
// environment speaks of a job that cannot be made out, since each of its
// processes would quietly get a group of one.
absl::StatusOr<std::optional<HostDaemon>> JoinHostDaemon(
    const cluster::Environment& environment, absl::Duration timeout);

// Whether nothing lists workers, and no launcher has other hosts.
bool HasNoCluster(const cluster::Environment& environment);

// The daemon of a named job whose replicas are all on this host. It has a
// device for as many as may come.
absl::StatusOr<HostDaemon> JoinJobDaemon(cluster::Environment environment,
                                         const std::string& job,
                                         absl::Duration timeout);

// For a caller that has learnt of its job in another way, as from PyTorch's
// store, and describes it with torchrun's `variables`. Of the process's own
// variables only the MUSTER_* settings count, and `variables` may replace those
// too. Even a job of one gets a daemon. One that `is_extra` leaves the workers
// that a cluster file lists to the main job, and takes only their credentials.
absl::StatusOr<HostDaemon> JoinGivenJob(
    const cluster::Environment::Variables& variables, bool is_extra,
    absl::Duration timeout);

// Says on stderr why a process that chose no daemon is in a group of `size` 1,
// if a launcher's variables show a larger job.
void WarnIfAlone(const cluster::Environment& environment, int size);

// The device of a process that is on its own: the first of MUSTER_DEVICES, or
// else a CPU.
absl::StatusOr<std::string> LoneDevice(const cluster::Environment& environment);

// Whether Connect would do anything but start a group of one.
bool IsPartOfJob();
// Whether `muster run` has started this process, or a launcher of several.
bool IsLaunched();

}  // namespace muster::client
