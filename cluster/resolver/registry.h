// The list of workers, where the launcher gives none: each host's daemon
// enrolls with the first, until they account for all of the job's processes.
//
// A state machine without I/O. One thread calls it.

#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "cluster/spec/address.h"

namespace muster::cluster {

// What one host knows of its place in a job.
struct Enrollment {
  bool operator==(const Enrollment&) const = default;

  // The cluster's name, and the launcher's processes on all hosts.
  std::string cluster;
  int size = 0;
  // The lowest of the launcher's ranks on this host, which orders the workers,
  // and how many there are.
  int first_rank = 0;
  int local_size = 0;
  Address address;
};

class Registry {
 public:
  // `own` is the first worker's, which must be added like any other. With
  // `consecutive`, each host's ranks are known to follow each other.
  Registry(Enrollment own, bool consecutive)
      : own_(std::move(own)), consecutive_(consecutive) {}

  // The host in the address is the one that the daemon chose, or else was seen
  // to call from. `first_host` is what it calls the first worker's host.
  // Once the list is complete it stays as it is, and only its own workers may
  // enroll again. The error is FAILED_PRECONDITION.
  absl::Status Add(Enrollment enrollment, const std::string& first_host = "");
  // For a daemon that has gone.
  void Remove(int first_rank);

  bool complete() const { return enrolled_ == own_.size; }
  // In rank order.
  std::vector<Address> addresses() const;
  int IndexOf(int first_rank) const;
  // Whom the list waits for, in words.
  std::string DescribeMissing() const;

 private:
  absl::Status CheckFits(const Enrollment& enrollment) const;

  const Enrollment own_;
  const bool consecutive_;
  std::map<int, Enrollment> hosts_;         // By first rank.
  std::map<int, std::string> first_hosts_;  // By first rank too.
  int enrolled_ = 0;                        // Processes.
};

}  // namespace muster::cluster
