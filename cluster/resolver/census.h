// What the resolver knows of the workers, whichever jobs their replicas are in.
// A Resolver owns it, and its jobs read it.

#pragma once

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/spec.h"
#include "cluster/spec/stall_clock.h"

namespace muster::cluster {

struct Census {
  struct Worker {
    bool has_reported() const { return devices.size() > 0; }

    bool connected = false;
    absl::Duration heard;  // On the clock.
    Devices devices;
    // Their number, of which other workers may tell before this one reports.
    int device_count = 0;
    std::vector<Report::Replica> replicas;  // None unless it is connected.
  };

  explicit Census(ClusterSpec cluster)
      : spec(std::move(cluster)),
        clock(HeartbeatInterval(spec)),
        workers(spec.workers.size()) {}

  // As far as they are known.
  int CountDevices() const;
  bool KnowsAllDevices() const;
  bool AllHaveReported() const;
  // Whether the worker's replicas may have been given up by their peers.
  bool IsLost(int worker) const;
  // Lines that say which other jobs hold devices. Each starts with a newline.
  std::string DescribeOthers(absl::string_view job) const;

  const ClusterSpec spec;
  StallClock clock;
  std::vector<Worker> workers;
  std::string store_fault;  // As in ClusterStatus.
};

// `job "run-17"`, or words for the one without a name.
std::string DescribeJob(absl::string_view job);

// A line for each job of these replicas, with the devices that it holds.
std::string DescribeHolders(const std::vector<const Report::Replica*>& replicas,
                            const ClusterSpec& spec);

}  // namespace muster::cluster
