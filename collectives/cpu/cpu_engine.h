// The engine that moves tensors through host memory and over the workers'
// links. Unless the replicas fold a call themselves, it gives that to a
// pipeline in which all workers have the same order.
//
// Calls without a key move in the order of their numbers. Keyed calls may be
// agreed in another order on each worker, so the first worker picks one for
// all. The two kinds have a pipeline each, so that neither waits for the other.
// Sends have one for each pair of workers, in the order of their acks.

#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>

#include "absl/container/flat_hash_map.h"
#include "collectives/cpu/folded_calls.h"
#include "collectives/cpu/pipeline.h"
#include "collectives/cpu/thread_pool.h"
#include "collectives/engine/engine.h"

namespace muster::collectives {

class CpuEngine final : public Engine {
 public:
  // All three must outlive it.
  CpuEngine(const GroupView& view, Outbox& outbox, ThreadPool& pool)
      : view_(view), outbox_(outbox), pool_(pool), folded_(view) {}

  bool Connect() override { return true; }
  void Add(Call& call, Plan plan,
           const std::optional<MatchedSend>& send) override;
  void Receive(int worker, Frame::Body frame) override;
  bool Advance(absl::Time now) override;
  Call* TakeFinished() override;
  bool idle() const override { return calls_ == 0; }
  const absl::Status& error() const override { return error_; }

  // The pipeline that the call would take. Its row carries that one's credit,
  // so that the first segments need not wait for any.
  Pipeline& PipelineOf(const Instance& instance) {
    return PipelineAt(instance.key ? kKeyed : kOrdered);
  }

 private:
  // The ids of pipelines.
  static constexpr int kOrdered = 0;
  static constexpr int kKeyed = 1;
  int IdBetween(int from, int to) const {
    return 2 + from * view_.num_workers() + to;
  }

  struct Planned {
    Call* call = nullptr;
    Plan plan;
  };

  // Each is made when it is first used.
  Pipeline& PipelineAt(int id);
  // Null, and an error, unless `worker` has a part in it.
  Pipeline* SharedWith(int worker, int id);
  void StartKeyed();

  const GroupView& view_;
  Outbox& outbox_;
  ThreadPool& pool_;
  std::map<int, Pipeline> pipelines_;
  FoldedCalls folded_;
  // Keyed calls that wait for the first worker to name them, and the keys that
  // it has named early.
  absl::flat_hash_map<int64_t, std::deque<Planned>> unnamed_;
  std::deque<int64_t> named_;
  int64_t calls_ = 0;
  absl::Status error_;
};

}  // namespace muster::collectives
