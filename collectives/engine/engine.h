// What moves the tensors of the calls that a group has agreed on.
//
// An engine serves one group for one epoch on one worker. It is a state
// machine: frames and the time come in as arguments, and it acts only through
// its calls' buffers and the outbox. Only the group's thread may call it.
// Destroying it aborts whatever it has not finished.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/agreement/group_view.h"
#include "collectives/engine/call.h"
#include "collectives/engine/frame.h"
#include "collectives/plan/plan.h"

namespace muster::collectives {

// A Send that has met its Recv.
struct MatchedSend {
  int64_t id = 0;  // Of its SendRequest.
  int from = 0;
  int to = 0;
};

class Engine {
 public:
  virtual ~Engine() = default;

  // Begins to set up whatever it needs on all workers, unless that has begun.
  // Returns whether that is done. Add does not wait for it.
  virtual bool Connect() = 0;

  // Every worker of the call must add it: all of the group, or the two ends of
  // `send`. The plan is not empty, the call's buffers have heard Begin, and the
  // call must stay until TakeFinished returns it.
  virtual void Add(Call& call, Plan plan,
                   const std::optional<MatchedSend>& send) = 0;

  // Takes a frame from the same engine on another worker.
  virtual void Receive(int worker, Frame::Body frame) = 0;

  // Does a bounded amount of work, and returns whether there was any.
  virtual bool Advance(absl::Time now) = 0;

  // The next call whose local replicas have their results, or null.
  virtual Call* TakeFinished() = 0;

  // Whether every call that was added has been taken.
  virtual bool idle() const = 0;

  // Why it can finish no more calls, as the error that the group's replicas are
  // to get: UNAVAILABLE, for a peer's bad frame or a failure of its own.
  virtual const absl::Status& error() const = 0;
};

// The view and the outbox outlive the engine.
using EngineFactory =
    std::function<std::unique_ptr<Engine>(const GroupView&, Outbox&)>;

}  // namespace muster::collectives
