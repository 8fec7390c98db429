// The one way in which a group's calls end. It tells the local replicas, and
// notes what each was told: for blame, should it leave next, and in the flight
// recorder.
//
// A GroupState owns it, and only its thread may call it.

#pragma once

#include <array>
#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/agreement/first_cause.h"
#include "collectives/group/departures.h"
#include "collectives/group/flight_recorder.h"
#include "collectives/group/roll_call.h"

namespace muster::collectives {

class CallFinisher {
 public:
  using Tell = absl::FunctionRef<void(int rank, CallBuffers&)>;

  // All must outlive it.
  CallFinisher(const GroupView& view, RollCall& roll_call,
               const Departures& departures, LastErrors& last_errors,
               FlightRecorder& recorder)
      : view_(view),
        roll_call_(roll_call),
        departures_(departures),
        last_errors_(last_errors),
        recorder_(recorder) {}

  // Has `tell` give each replica its result, and drops the call.
  void Succeed(Call& call, absl::Time now, Tell tell);
  // For a check that has been agreed: ends it for each replica whose delegate
  // has finished, and drops it after the last.
  void SucceedIfFinished(Call& call, absl::Time now);
  // The call stays, as rows may yet come for it.
  void Fail(Call& call, const absl::Status& error, absl::Time now);
  // For a submission that has become no call.
  void TurnAway(int rank, const Submission& submission,
                const absl::Status& error, absl::Time now);

  // Errors from now on are those of a broken group.
  void OnBroken() { broken_ = true; }

  // Why the group must break, if a check has failed that some replica did not
  // wait for. That one's delegate is out of step with the others'.
  const absl::Status& launch_error() const { return launch_error_; }

  // The calls that have succeeded here on that engine.
  int64_t completed(EngineKind engine) const {
    return completed_[static_cast<int>(engine)];
  }

 private:
  void End(Call& call, int local, absl::StatusCode code, absl::Time now,
           Tell tell);
  void SucceedFor(Call& call, int local, absl::Time now, Tell tell);
  // Returns the error as the replicas are to see it.
  absl::Status NoteLaunchError(const absl::Status& error);
  // Notes that a replica gets the error, and returns it as that is to see it.
  absl::Status NoteError(int rank, Collective collective, bool asynchronous,
                         const absl::Status& error, absl::Time now);

  const GroupView& view_;
  RollCall& roll_call_;
  const Departures& departures_;
  LastErrors& last_errors_;
  FlightRecorder& recorder_;
  bool broken_ = false;
  absl::Status launch_error_;
  std::array<int64_t, 4> completed_ = {};
};

}  // namespace muster::collectives
