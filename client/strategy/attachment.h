// Turns a strategy's options into connected groups, one for each of its
// devices.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cluster/spec/spec.h"
#include "muster/group.h"
#include "muster/local_cluster.h"
#include "muster/strategy.h"

namespace muster::client {

// What a strategy knows of its place. It never changes.
struct Placement {
  Arrangement arrangement = Arrangement::kDefault;
  cluster::Task worker;
  ClusterResolver resolver;
  InputContext input;
  // By local rank.
  std::vector<int> ranks;
  std::vector<std::string> devices;
};

// The members end in the reverse of their order here, as they must.
struct Attachment {
  std::optional<LocalCluster> own_cluster;
  std::vector<Group> connections;
  // By local rank: the group of the strategy's replicas, on which they agree
  // how things stand, and a subgroup of the same for the user's calls.
  std::vector<Group> control;
  std::vector<Group> work;
  Placement placement;
};

absl::StatusOr<Attachment> Attach(const StrategyOptions& options);

// A fresh subgroup for Attachment::work. Every replica must call it.
absl::StatusOr<Group> MakeWorkGroup(Group& control);

}  // namespace muster::client
