// A group's Sends and Recvs. They need no roll call of all: the sender's worker
// sends a SendRequest, and the receiver's worker checks it against a Recv and
// returns a SendAck.
//
// A GroupState owns it, and only its thread may call it.

#pragma once

#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "collectives/group/call_finisher.h"
#include "collectives/group/departures.h"
#include "collectives/group/engines.h"
#include "collectives/group/match_queue.h"
#include "collectives/group/roll_call.h"

namespace muster::collectives {

class PointToPoint {
 public:
  // All must outlive it.
  PointToPoint(const GroupView& view, Outbox& outbox, RollCall& roll_call,
               const Departures& departures, Engines& engines,
               CallFinisher& finisher)
      : view_(view),
        outbox_(outbox),
        roll_call_(roll_call),
        departures_(departures),
        engines_(engines),
        finisher_(finisher) {}

  void Submit(int rank, Submission submission, absl::Time now);
  // An error is for a frame that no sound peer would have sent.
  absl::Status Receive(int worker, SendRequest request, absl::Time now);
  absl::Status Receive(int worker, const SendAck& ack, absl::Time now);

  // Starts the calls that have waited for NCCL, and returns whether there were
  // any.
  bool Advance(absl::Time now);
  // Ends an unmatched Send or Recv if its partner has left.
  void CheckPartner(Call& call, absl::Time now);
  // Forgets all calls.
  void Clear();

 private:
  struct Match {
    SendRequest request;
    Call* recv = nullptr;
    absl::StatusOr<Outcome> outcome;
  };

  void OnMatch(const SendRequest& request, Call& recv, absl::Time now);
  // `engine` is kNone if there is nothing to move.
  void Accept(const Match& match, EngineKind engine, absl::Time now);
  void OnAck(Call& send, const SendAck& ack, absl::Time now);
  void Move(Call& call, const MatchedSend& send, EngineKind engine,
            absl::Time now);

  const GroupView& view_;
  Outbox& outbox_;
  RollCall& roll_call_;
  const Departures& departures_;
  Engines& engines_;
  CallFinisher& finisher_;
  MatchQueue queue_;
  std::vector<Match> awaiting_nccl_;
};

}  // namespace muster::collectives
