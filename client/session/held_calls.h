// The calls that wait in their replica for their turn at a buffer, with their
// tensors untouched, and the later ordered calls of the same groups.
//
// A thread, which starts with the first such call, submits each when its turn
// comes. The thread that reads the daemon's replies cannot, as that may take a
// long copy or a reply.
//
// Its Session owns it. Thread-safe.

#pragma once

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "absl/time/time.h"
#include "client/memory/claim.h"
#include "client/session/call.h"
#include "collectives/base/mutex.h"

namespace muster::client {

class HeldCalls {
 public:
  // Both run on the thread, which holds no lock then. The second runs again and
  // again while a call of that order waits past its timeout.
  using Submit = std::function<void(CallSpec, const std::shared_ptr<Call>&)>;
  using ReportOverdue = std::function<void(Claim::Order)>;

  HeldCalls(Submit submit, ReportOverdue report_overdue);
  // Waits until all have been submitted.
  ~HeldCalls();

  bool HoldsAny(Claim::Order order);
  // The spec must have a timeout, and the call an order.
  void Add(CallSpec spec, const std::shared_ptr<Call>& call);
  // Call it after a claim is released.
  void Recheck();

 private:
  struct Entry {
    std::shared_ptr<Call> call;
    CallSpec spec;
    absl::Time deadline;
    // What the spec borrows.
    std::vector<TensorView> inputs;
    std::vector<Tensor> outputs;
    std::string name;
  };
  struct Queue {
    std::deque<std::unique_ptr<Entry>> entries;
    // No deadline needs a look before this.
    absl::Time next_look = absl::InfiniteFuture();
  };

  void Run();
  // These release the lock for a while.
  void SubmitFirst(Queue& queue) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void CheckDeadlines(Claim::Order order, Queue& queue)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Submit submit_;
  const ReportOverdue report_overdue_;
  std::atomic<bool> holding_ = false;

  Mutex mutex_;
  CondVar wake_;
  // A queue stays until its last call has been submitted.
  std::map<Claim::Order, Queue> queues_ ABSL_GUARDED_BY(mutex_);
  bool changed_ ABSL_GUARDED_BY(mutex_) = false;
  bool ending_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace muster::client
