// What `muster status` shows: the daemons' answers, merged. Plain values and a
// pure function.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "collectives/agreement/descriptor.h"
#include "muster/v1/status.pb.h"

namespace muster::cli {

absl::Status NotAsked();

struct Answer {
  // Who was expected there, if that was known.
  std::string task;
  std::string address;
  absl::StatusOr<v1::WorkerStatus> status = NotAsked();
};

struct CallState {
  struct AbsentRank {
    int rank = 0;
    std::optional<v1::RecentCall> last_call;
    // One that it is in instead, in whichever group.
    std::optional<v1::MemberCall> current_call;
  };

  std::string title;
  double waited_seconds = 0;
  bool moving = false;
  v1::Engine engine = v1::NO_ENGINE;
  // Every rank that the call concerns is in one of these three.
  std::vector<int> arrived;
  std::vector<AbsentRank> missing;
  // No worker that answered can speak for these.
  std::vector<int> unknown;
  // Those that have arrived, by their sites, as far as they have given any.
  std::map<std::string, std::vector<int>> callers;
};

struct GroupSummary {
  std::string job;
  std::string name;
  uint64_t key = 0;
  int64_t epoch = 0;
  std::vector<std::string> members;
  // Set if any worker holds the group to be broken.
  std::optional<v1::Error> error;
  int joiners = 0;
  // The longest waiting first. Workers list only their oldest calls, so
  // `pending_count` may be more.
  std::vector<CallState> pending;
  int64_t pending_count = 0;
  // Calls that each engine has completed, on the worker that has seen most.
  int64_t cpu_calls = 0;
  int64_t nccl_calls = 0;
  int64_t delegate_calls = 0;
  std::string why_not_nccl;
};

struct ClusterState {
  // Empty for daemons that did not answer, and that no answer accounts for.
  std::string name;
  // In rank order, then the resolver if it runs alone. One that was not asked
  // has the status NotAsked().
  std::vector<Answer> daemons;
  std::string resolver_address;
  std::vector<GroupSummary> groups;
};

inline constexpr char kResolverTask[] = "resolver";

// The clusters that the answers come from.
std::vector<ClusterState> MergeAnswers(absl::Span<const Answer> answers);

inline std::string EngineName(v1::Engine engine) {
  return std::string(NameOf(static_cast<collectives::EngineKind>(engine)));
}

}  // namespace muster::cli
