// Keeps two runs of the job without a name from being paired off. While that
// forms, a second process may claim a device that another holds. Either the
// holder has just died, or the two are of different runs, and nothing says
// which of them the other devices' replicas belong with. So the holder is kept
// from the resolver for as long as a death takes to be seen, and then both
// fail.
//
// A state machine; a Node owns it.

#pragma once

#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "server/worker/device_table.h"

namespace muster::server {

class DeviceContest {
 public:
  // Both must outlive it.
  DeviceContest(const Identity& self, DeviceTable& devices)
      : self_(self), devices_(devices) {}

  // The error for a process that has lost a contest, once.
  absl::Status TakeVerdict(const AttachRequest& request, absl::Time now);
  // For a request that has found all of `held` taken. Returns whether those are
  // now contested.
  bool Claim(const AttachRequest& request, const std::vector<int>& held,
             absl::Time now);
  // The device's replica has gone. If it was contested, the others no longer
  // are.
  void OnLeaving(int device);
  // Once it is time, the error with which the contested replicas are to fail.
  absl::Status Decide(absl::Time now);

 private:
  using Process = std::pair<std::string, int>;  // A host and a pid.

  const Identity& self_;
  DeviceTable& devices_;
  std::optional<absl::Time> since_;
  std::set<Process> claimants_;
  // They are told until then.
  absl::Status verdict_;
  absl::Time verdict_ends_ = absl::InfinitePast();
};

}  // namespace muster::server
