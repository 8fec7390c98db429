// Where the ranks' programs are, for people and as JSON. Pure functions.

#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "client/cli/status/cluster_state.h"
#include "collectives/base/stack.h"
#include "muster/v1/status.pb.h"

namespace muster::cli {

// Its names are safe to print.
collectives::Stack StackOf(const v1::DeviceStatus& device);

// " at train.py:26", or nothing.
std::string AtSite(const std::string& site);
// ` of job "run-17"`, or nothing.
std::string OfJob(const std::string& job);
// `barrier #1 of group "pair" at train.py:26`.
std::string DescribeCall(const v1::MemberCall& call);

// A paragraph for each set of ranks with equal stacks. Nothing if the workers
// were not asked for them.
std::string FormatStacks(const ClusterState& cluster);

nlohmann::ordered_json StackJson(const v1::DeviceStatus& device);
nlohmann::ordered_json MemberCallJson(const v1::MemberCall& call);

}  // namespace muster::cli
