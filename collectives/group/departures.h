// The replicas that have left a group, and the errors that follow from that. It
// is the only record of them: subgroups that are made later learn of them here.
//
// The first cause wins. Once a replica has left in disorder, as by dying, its
// error stands for every later departure.
//
// A GroupState owns it, and only its thread may call it.

#pragma once

#include <deque>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/agreement/group_view.h"
#include "collectives/engine/frame.h"

namespace muster::collectives {

class Departures {
 public:
  struct Entry {
    // As its subgroups hear of it.
    Departure departure;
    std::string event;   // Completes "rank 2 ..." in this group.
    absl::Status error;  // For the calls that needed it.
  };

  // `view` must outlive it.
  explicit Departures(const GroupView& view)
      : view_(view), by_rank_(view.size()), by_worker_(view.num_workers()) {}

  // Of a rank that has not left yet. `how` is its event for subgroups.
  void Add(const Departure& departure, absl::string_view how);
  void OnGoodbye(int worker) {
    by_worker_[worker].said_goodbye = AnyOn(worker);
  }

  // Null while the rank is there.
  const Entry* Find(int rank) const { return by_rank_[rank]; }
  const std::deque<Entry>& oldest_first() const { return entries_; }
  // Whether the worker sends no more rows.
  bool AnyOn(int worker) const { return by_worker_[worker].left > 0; }
  bool said_goodbye(int worker) const {
    return by_worker_[worker].said_goodbye;
  }
  // Whether losing the worker is no loss, as a departure follows all the frames
  // of the replica's calls.
  bool AllOn(int worker) const {
    return said_goodbye(worker) ||
           by_worker_[worker].left == view_.workers[worker].size();
  }

  // Why collectives fail, if anyone has left.
  const absl::Status& error() const { return error_; }
  // The error of the first departure that was not in good order.
  const absl::Status& disorder() const { return disorder_; }
  // Why a Send or a Recv of `rank` fails, if it does. `partner` may be kAll.
  absl::Status ErrorFor(int rank, int partner) const;
  // The error for what a replica did after it was told of `cause`, or of
  // nothing.
  absl::Status WithCause(const absl::Status& error,
                         const absl::Status& cause) const;

 private:
  struct WorkerState {
    int left = 0;
    bool said_goodbye = false;
  };

  const GroupView& view_;
  std::deque<Entry> entries_;
  std::vector<const Entry*> by_rank_;
  std::vector<WorkerState> by_worker_;
  absl::Status error_;
  absl::Status disorder_;
};

}  // namespace muster::collectives
