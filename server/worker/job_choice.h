// Which job a replica is in, where a launcher has a say. Pure functions.
//
// A launch is mostly a job. But some programs are launched once on each host,
// and those launches make one group. They are told by their layout: all
// processes are on one worker of several, and hold all of its devices.

#pragma once

#include <string>

#include "cluster/resolver/view.h"
#include "server/worker/device_table.h"

namespace muster::server {

struct JobChoice {
  bool operator==(const JobChoice&) const = default;

  std::string job;
  cluster::Terms terms;
};

// For a replica that is in the table. The choice holds for all replicas of its
// launch there that have yet to join.
JobChoice ChooseJob(const Replica& replica, const DeviceTable& devices,
                    const Identity& self);

}  // namespace muster::server
