// One order of NCCL launches on every worker, whatever their groups, keys and
// tags. NCCL deadlocks, or mixes calls up, unless ranks launch in one order.
//
// This is Skeen's atomic multicast. Each worker of a call proposes a stamp
// above all that it has seen, and the highest proposal is the call's. A call
// may launch once its stamp is settled and is the lowest on each of its GPUs:
// an unsettled one can only rise, and a later one starts higher. So no two
// workers launch two calls in different orders, and only a call's own workers
// take part.
//
// A daemon has one, and only its thread may call it.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

namespace muster::collectives {

class LaunchQueue {
 public:
  // A call's place. It holds up later calls on its GPUs for as long as it
  // exists.
  class Turn {
   public:
    Turn(LaunchQueue& queue, std::vector<int> gpus);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn() { Leave(); }

    // This worker's proposal, until Settle. No two calls ever share one.
    int64_t stamp() const { return stamp_; }
    void Settle(int64_t highest);
    bool IsNext() const;

   private:
    void Enter();
    void Leave();

    LaunchQueue& queue_;
    const std::vector<int> gpus_;
    int64_t stamp_;
  };

  // `worker_id` is a place in the cluster.
  explicit LaunchQueue(int worker_id) : worker_id_(worker_id) {}

  // Whether a peer may have proposed it.
  static bool IsStamp(int64_t stamp) {
    return stamp > 0 && stamp < int64_t{1} << 62;
  }

  // The lowest stamp on the GPU.
  std::optional<int64_t> First(int gpu) const;

 private:
  const int worker_id_;
  int64_t clock_ = 0;
  std::map<int, std::multiset<int64_t>> stamps_;  // By GPU.
};

}  // namespace muster::collectives
