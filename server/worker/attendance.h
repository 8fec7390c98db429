// Each worker of a view must soon show that it has the view too. After that,
// only its links can give it away. A state machine; a Job owns it.

#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <vector>

#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/stall_clock.h"
#include "server/worker/failure_detector.h"
#include "server/worker/network.h"

namespace muster::server {

class Attendance {
 public:
  // All three must outlive it.
  Attendance(const Identity& self, const cluster::StallClock& clock,
             const FailureDetector& peers)
      : self_(self), clock_(clock), peers_(peers) {}

  void OnView(const cluster::View& view);
  void OnFrame(int worker, uint64_t group_key);
  // The worker is lost by other means.
  void Excuse(int worker) { awaited_.erase(worker); }
  // The workers that have taken too long. Each is returned once.
  std::vector<FailureDetector::Loss> TakeLosses();

  // The view's workers, with their incarnations there.
  const std::map<int, uint64_t>& workers() const { return workers_; }
  bool awaited(int worker) const { return awaited_.contains(worker); }
  // Whether frames of this incarnation of the worker belong in the view.
  bool IsInView(int worker, uint64_t incarnation) const;

 private:
  const Identity& self_;
  const cluster::StallClock& clock_;
  const FailureDetector& peers_;

  uint64_t group_key_ = 0;
  absl::Duration since_;  // On the stall clock.
  std::map<int, uint64_t> workers_;
  std::set<int> awaited_;
};

}  // namespace muster::server
