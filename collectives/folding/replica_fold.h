// One replica's share of the all-reduces that a group on one host folds through
// a FoldArea, on the replicas' own cores.
//
// A reduction goes in turns, each cut into a part for every replica. A replica
// stages the parts that are not its own, folds its own from what the others
// have staged, and collects the others' results. It stages a turn only once it
// has collected the turn whose place that takes. So all peers have read those
// inputs, and a peer that has staged a turn has read the older result.
//
// It is a state machine that never waits and does no I/O. Thread-compatible.

#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <optional>
#include <vector>

#include "absl/types/span.h"
#include "collectives/folding/fold_area.h"
#include "collectives/kernels/kernels.h"
#include "collectives/tensor/layout.h"
#include "muster/dtype.h"

namespace muster::collectives {

// Of all replicas' `from`, into each one's `to`. There is a kernel for it.
struct Reduction {
  DType dtype = DType::kFloat32;
  ReduceOp op = ReduceOp::kSum;
  Layout from;
  Layout to;
  int64_t most_part_bytes = 0;
};

class ReplicaFold {
 public:
  // A call's input and output.
  class Tensors {
   public:
    virtual void Read(const Layout& input, std::byte* stream) = 0;
    virtual void Write(const std::byte* stream, const Layout& output) = 0;
    // The first byte of each, if it lies in memory in one piece. Or null.
    virtual const std::byte* input() const = 0;
    virtual std::byte* output() const = 0;

   protected:
    ~Tensors() = default;
  };

  // A peer that is behind, and its Counters::steps from before that was seen.
  struct Laggard {
    int rank = 0;
    uint32_t steps = 0;
  };

  ReplicaFold(FoldArea area, int rank) : area_(area), rank_(rank) {}

  // All replicas must add the same reductions in the same order. Returns what
  // collected() is once they are done, until when `tensors` must stay.
  int64_t Add(Tensors& tensors, absl::Span<const Reduction> reductions);

  // Stages, folds or collects one turn, and returns whether it could.
  bool Step();
  // Whom it waits for. Nobody, if it is idle or can step.
  std::optional<Laggard> Awaited() const;

  int64_t added() const { return added_; }
  int64_t collected() const { return collected_; }
  bool idle() const { return collected_ == added_; }

 private:
  struct Job {
    Tensors* tensors = nullptr;
    const Kernel* kernel = nullptr;
    Reduction reduction;
    int64_t length = 0;  // In elements, as is the next.
    int64_t part_length = 0;
    int64_t first_turn = 0;
    int64_t end_turn = 0;
  };

  using Counter = std::atomic<int64_t> FoldArea::Counters::*;

  const Job& JobOf(int64_t turn) const;
  // The part that `folder` folds.
  Layout PartOf(const Job& job, int64_t turn, int folder, const Layout& whole,
                DType dtype) const;
  // A replica whose counter has yet to pass the turn.
  std::optional<Laggard> FindBehind(Counter counter, int64_t turn) const;
  bool MayStage() const {
    return staged_ < added_ && staged_ < collected_ + FoldArea::kDepth;
  }
  void Stage();
  void Fold();
  void Collect();
  void Publish(Counter counter, int64_t value);

  const FoldArea area_;
  const int rank_;
  std::deque<Job> jobs_;
  int64_t added_ = 0;
  int64_t staged_ = 0;
  int64_t folded_ = 0;
  int64_t collected_ = 0;
  std::vector<std::byte> packed_;  // Its own input, where that is in pieces.
};

}  // namespace muster::collectives
