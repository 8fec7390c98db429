// What the collectives need of a view: who is in the group for one epoch, and
// on which workers. Immutable once made.

#ifndef MUSTER_COLLECTIVES_GROUP_VIEW_H_
#define MUSTER_COLLECTIVES_GROUP_VIEW_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/types/span.h"

namespace muster::collectives {

struct GroupView {
  // A worker with members in the group. Elsewhere in this folder, `worker` is a
  // place in `workers`.
  struct Worker {
    int id = 0;  // Its place in the cluster, by which links know it.
    std::string task;
    int first_rank = 0;
    int ranks = 0;
  };

  struct Member {
    int worker = 0;
    std::string label;  // "worker:1 CPU:0, node-b, pid 4711".
    int world_rank = 0;
    // If its device is a GPU: as in cluster::GpuInfo.
    std::optional<int> gpu;
    std::string gpu_identity;
    int nccl_version = 0;
  };

  // Adds the next rank, and fills in its `worker`. Workers must come in rising
  // order of id.
  void Add(int worker_id, std::string task, Member member);

  int size() const { return static_cast<int>(members.size()); }
  int num_workers() const { return static_cast<int>(workers.size()); }
  const Worker& local() const { return workers[self]; }
  bool IsLocal(int rank) const { return members[rank].worker == self; }
  // The worker with this id, or -1.
  int FindWorker(int id) const;
  std::vector<int> RanksOn(int worker) const;
  // The ranks here of those world ranks that are members.
  std::vector<int> FromWorld(absl::Span<const int> world_ranks) const;

  // The largest input with which a replica of `worker` rides in the roll call.
  int64_t InlineLimit(int worker) const;

  // "rank 2 (worker:1 CPU:0, node-b, pid 4711)", or for several, "ranks 2-3
  // (worker:1)".
  std::string Describe(absl::Span<const int> ranks) const;

  std::string name;
  const GroupView* parent = nullptr;  // Of a subgroup, which it outlives.
  uint64_t key = 0;
  int64_t epoch = 0;
  std::vector<Worker> workers;
  std::vector<Member> members;
  int self = 0;
  int64_t segment_bytes = 0;
  int64_t inline_bytes = 0;
  // Why NCCL cannot join these members, or empty if it can.
  std::string why_not_nccl;
};

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_GROUP_VIEW_H_
