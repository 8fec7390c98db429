// What the collectives need of a view: who is in the group for one epoch, and
// on which workers. Immutable once made.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "absl/types/span.h"
#include "collectives/base/ids.h"

namespace muster::collectives {

struct GroupView {
  // A worker with members in the group.
  struct Worker {
    int size() const { return static_cast<int>(ranks.size()); }

    WorkerId id{};
    std::string task;
    std::vector<int> ranks;  // In rising order.
  };

  struct Member {
    int worker = 0;
    int local = 0;      // Its place among that worker's ranks.
    std::string label;  // "worker:1 CPU:0, node-b, pid 4711".
    WorldRank world_rank{};
    // If its device is a GPU: as in cluster::GpuInfo.
    std::optional<int> gpu;
    std::string gpu_identity;
    int nccl_version = 0;
  };

  // Adds the next rank, and fills in its `worker` and `local`.
  void Add(WorkerId id, std::string task, Member member);

  int size() const { return static_cast<int>(members.size()); }
  int num_workers() const { return static_cast<int>(workers.size()); }
  const Worker& local() const { return workers[self]; }
  bool is_crowded() const {
    return shared_cores && num_workers() >= *shared_cores;
  }
  bool IsLocal(int rank) const { return members[rank].worker == self; }
  // These two convert between a local replica's rank and its place here.
  int LocalOf(int rank) const { return members[rank].local; }
  int RankOfLocal(int index) const { return local().ranks[index]; }
  // Whether a number from a peer is the rank of a member on that worker.
  bool IsOn(int worker, int rank) const {
    return rank >= 0 && rank < size() && members[rank].worker == worker;
  }
  WorldRank ToWorld(int rank) const { return members[rank].world_rank; }
  std::vector<int> WorldRanks() const;
  // The member's rank here, or -1.
  int FromWorld(WorldRank rank) const;
  // The worker with this id, or -1.
  int FindWorker(WorkerId id) const;
  const std::vector<int>& RanksOn(int worker) const {
    return workers[worker].ranks;
  }
  // The ranks here of those in an error of the world that are members.
  std::vector<int> MembersAmong(absl::Span<const int> world_ranks) const;

  // The largest input that a replica of `worker` sends inline.
  int64_t InlineLimit(int worker) const;

  // "rank 2 (worker:1 CPU:0, node-b, pid 4711)", or for several, "ranks 2-3
  // (worker:1)".
  std::string Describe(absl::Span<const int> ranks) const;

  // `Abort in group "world": rank 2 (...) gave up.`, for the `headline` "Abort"
  // and the `action` "gave up".
  absl::Status Blame(absl::StatusCode code, absl::string_view headline,
                     absl::Span<const int> ranks,
                     absl::string_view action) const;
  // The same for ranks that are lost, as UNAVAILABLE.
  absl::Status BlameLoss(absl::Span<const int> ranks,
                         absl::string_view action) const {
    return Blame(absl::StatusCode::kUnavailable, "Peer lost", ranks, action);
  }
  // The ranks are on one worker, and `why` completes "worker:2 ...".
  absl::Status BlameUnreachable(absl::Span<const int> ranks,
                                absl::string_view why) const;
  // `frame` is something that no sound worker would have sent.
  absl::Status BlameBadFrame(int worker, absl::string_view frame) const;

  std::string name;
  const GroupView* parent = nullptr;  // Of a subgroup, which it outlives.
  uint64_t key = 0;
  int64_t epoch = 0;
  std::vector<Worker> workers;  // In rising order of id.
  std::vector<Member> members;
  std::vector<int> by_world_rank;  // The ranks, in the order of the world's.
  int self = 0;
  int64_t segment_bytes = 0;
  int64_t inline_bytes = 0;
  int fan_out = 8;  // As in cluster::Tuning.
  // If the whole cluster is on this host: the cores that its daemons share.
  std::optional<int> shared_cores;
  // Why NCCL cannot join these members, or empty if it can.
  std::string why_not_nccl;
};

}  // namespace muster::collectives
