// A worker's way out to other daemons: gRPC in musterd, and queues in the
// simulator. No method blocks, fails or calls back into the worker.

#pragma once

#include <cstdint>
#include <map>
#include <optional>

#include "cluster/resolver/view.h"
#include "cluster/spec/spec.h"
#include "collectives/engine/engine.h"
#include "collectives/engine/frame.h"

namespace muster::server {

// In place of a worker's index.
inline constexpr int kResolverIndex = -1;

// Which worker this is.
struct Identity {
  const cluster::Task& task() const { return spec.workers[index].task; }

  cluster::ClusterSpec spec;
  int index = 0;
  uint64_t incarnation = 0;
  cluster::Devices devices = 1;
  // Those of them that are GPUs, by their index.
  std::map<int, cluster::GpuInfo> gpus;
  // Null unless it has both GPUs and NCCL.
  collectives::EngineFactory make_nccl_engine;
  // Whether it was started for one launch, which then needs no name.
  bool serves_one_launch = false;
  std::optional<int> shared_cores;  // As in collectives::GroupView.
  // Whether data links wait for Network::DialData. All workers agree on it.
  bool dials_lazily = spec.workers.size() > 8;
};

// What a worker has sent to the others.
struct Traffic {
  int64_t frames = 0;
  int64_t tensor_bytes = 0;
};

// Frames wait while a link is first being made. Links that close are made
// again.
class Network : public collectives::Outbox {
 public:
  // Closes both links to the worker, and drops the frames that wait for them.
  virtual void ResetLinks(int worker) = 0;
  // For a worker that dials lazily. It holds until the links close.
  virtual void DialData(int worker) = 0;
  // Drops those of one job alone. `job` is as in Frame.
  virtual void DropWaiting(int worker, uint64_t job) = 0;

  // Only while the resolver is connected.
  virtual void SendReport(const cluster::Report& report) = 0;
  virtual void ResetResolverLink() = 0;
};

}  // namespace muster::server
