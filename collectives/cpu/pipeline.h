// Runs plans one after another, in pipelined segments, sending and receiving at
// once.
//
// A pass is cut into stripes. Stripe n holds the n-th segment of every block
// and runs the whole schedule by itself, with a few stripes open at a time.
// Stripes are numbered on from call to call, alike on every worker, so the
// pipeline does not drain between calls and a frame needs no other address.
//
// A worker opens a stripe only when all that it sends to have given it credit.
// So links are always read, yet memory stays bounded however large or many the
// calls are. No cycle of waiting can form: credits reach past the stripe that
// their sender is to open next, so the worker furthest behind can always go on.
//
// A CpuEngine owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/agreement/group_view.h"
#include "collectives/cpu/step.h"
#include "collectives/cpu/thread_pool.h"
#include "collectives/engine/call.h"
#include "collectives/engine/frame.h"
#include "collectives/plan/plan.h"

namespace muster::collectives {

class Pipeline {
 public:
  Pipeline(int id, const GroupView& view, Outbox& outbox, ThreadPool& pool);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;

  // Every worker must add the same calls in the same order. The plan is not
  // empty, and the call must stay until TakeFinished returns it.
  void Add(Call& call, Plan plan);

  void Receive(int worker, Segment segment);
  void ReceiveCredit(int worker, int64_t limit);
  // The credit to put into a frame that is about to go to `worker`.
  int64_t CreditFor(int worker);

  // Does a bounded amount of work, and returns whether there was any.
  bool Advance(absl::Time now);

  // The next call that has nothing left to do on this worker, or null.
  Call* TakeFinished();

  // Set by the first frame that no sound peer would have sent.
  const absl::Status& error() const { return error_; }

 private:
  // One pass of one call.
  struct PassState {
    Call* call = nullptr;
    Pass pass;
    std::vector<Role> roles;
    std::vector<int> senders;
    std::vector<int> receivers;
    // Whether its stripes need no steps, and are over once they have opened.
    bool in_place = false;
    int64_t length = 0;  // Of the longest block.
    int64_t segment_length = 0;
    int64_t first_stripe = 0;
    int64_t end_stripe = 0;
    bool ends_call = false;
  };

  struct Stripe {
    // By block. Null where this worker has nothing, or nothing more, to do.
    std::vector<std::unique_ptr<Step>> steps;
    int unfinished = 0;
  };

  struct StepId {
    int64_t stripe = 0;
    int block = 0;
  };

  int64_t next_stripe() const {
    return retired_ + static_cast<int64_t>(open_.size());
  }
  Step* Find(const StepId& id) const;
  bool TryOpen(int64_t window);
  void Open(const PassState& state);
  void Accept(int worker, Segment segment);
  int64_t Run(const StepId& id);
  void Reject(int worker, absl::string_view what);

  const int id_;
  const GroupView& view_;
  Outbox& outbox_;
  ThreadPool& pool_;

  std::deque<PassState> passes_;
  int64_t added_ = 0;    // Stripes in all passes so far.
  int64_t retired_ = 0;  // The number of the first open stripe.
  std::deque<Stripe> open_;
  std::deque<StepId> reading_;  // Steps that wait for local replicas.
  std::deque<StepId> ready_;    // Steps that may be able to run.
  std::deque<Call*> finished_;
  absl::Time last_progress_;

  // Segments of stripes that have credit but are not yet open.
  std::multimap<int64_t, std::pair<int, Segment>> early_;
  // By worker.
  std::vector<int64_t> early_bytes_;
  std::vector<int64_t> credit_from_;
  std::vector<int64_t> credit_to_;
  absl::Status error_;
};

}  // namespace muster::collectives
