// How each worker's row of a roll call gets to all the others. A small group
// sends it to each, in one hop. In a large one, rows go up a tree and the table
// comes back down, so that a worker sends a few frames however large that is.
//
// A GroupState owns it, and only its thread may call it.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "collectives/agreement/group_view.h"
#include "collectives/engine/frame.h"
#include "collectives/group/roll_call.h"

namespace muster::collectives {

class RowExchange {
 public:
  // The credit for a row of that call that is about to go to that worker.
  using Credits = std::function<int64_t(const Instance&, int worker)>;
  using Sink = absl::FunctionRef<absl::Status(int worker, Row row)>;

  // All three references must outlive it.
  static std::unique_ptr<RowExchange> For(const GroupView& view,
                                          const RollCall& roll_call,
                                          Outbox& outbox, Credits credits);
  virtual ~RowExchange() = default;

  // This worker's own.
  virtual void Share(Row row) = 0;
  // The error is for a frame that no sound peer would have sent.
  virtual absl::Status Receive(int worker, Relay relay) = 0;
  // Call it after either. Other workers' rows go to `sink`, up to an error.
  virtual absl::Status Deliver(Sink /*sink*/) { return absl::OkStatus(); }
  // Sends what has waited to share a frame, and returns whether there was any.
  virtual bool Flush() { return false; }

  // How many tables have come through relays. Every worker gets them in the
  // same order, but another's frames may overtake them.
  virtual int64_t relayed() const { return 0; }
  // Whether a local replica has yet to make the call that the query is about.
  virtual bool IsAbsent(int local, const StallQuery& query) const = 0;
};

}  // namespace muster::collectives
