// The kinds of call. Programs have no need of it, but Group's templates do.

#pragma once

#include <cstdint>

namespace muster::collectives {

// The values are those of muster.v1.Collective.
enum class Collective : uint8_t {
  kUnspecified,
  kBarrier,
  kCommit,
  kAllGather,
  kAllReduce,
  kBroadcast,
  kReduce,
  kGather,
  kScatter,
  kReduceScatter,
  kAllToAll,
  kSend,
  kRecv,
  // The meeting with which a subgroup begins. Only daemons call it.
  kSubgroup,
  kCheckEqual,
  kScan,
};

}  // namespace muster::collectives
