// Tells replicas that their group has broken, in or out of a call, and then
// that all have heard.
//
// It is for replicas whose delegate moves their tensors. When one of them
// aborts that, the others' kernels may end too, with garbage in their outputs.
// So each must first stop trusting its delegate, and none aborts until all
// have. A worker that is lost never says so: the replicas keep the time
// themselves, as they must when their own daemon is lost.
//
// A GroupState owns it, and only its thread may call it.

#pragma once

#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/string_view.h"
#include "collectives/agreement/group_view.h"
#include "collectives/engine/frame.h"
#include "collectives/group/departures.h"

namespace muster::collectives {

// One replica's end of that. No method blocks or calls back.
class Watcher {
 public:
  virtual ~Watcher() = default;

  // If it has `left` the group, nobody waits for it, and it hears no more.
  virtual void OnBroken(const absl::Status& error, bool left) = 0;
  virtual void OnAllHeard() = 0;
  // Whether it has stopped answering.
  virtual bool IsFrozen() const = 0;
};

class Watchers {
 public:
  // All must outlive it.
  Watchers(const GroupView& view, const Departures& departures, Outbox& outbox)
      : view_(view),
        departures_(departures),
        outbox_(outbox),
        locals_(view.local().size()),
        workers_(view.num_workers()) {}

  // It takes the place of the replica's earlier one.
  void Add(int rank, std::shared_ptr<Watcher> watcher);
  // For a replica that leaves. `how` completes "rank 2 ...".
  void Remove(int rank, absl::string_view how);

  // Only the first error counts.
  void OnBroken(const absl::Status& error);
  void OnHeard(int rank);
  void OnWorkerHeard(int worker);
  // Call it after a departure.
  void Review();

  bool broken() const { return !error_.ok(); }
  bool IsFrozen(int local) const {
    return locals_[local].watcher && locals_[local].watcher->IsFrozen();
  }

 private:
  struct Local {
    std::shared_ptr<Watcher> watcher;  // Null once it has no more to hear.
    bool heard = false;
  };
  struct Peer {
    bool heard = false;
    bool told = false;  // That this worker's replicas have heard.
  };

  const GroupView& view_;
  const Departures& departures_;
  Outbox& outbox_;
  std::vector<Local> locals_;
  std::vector<Peer> workers_;
  bool any_ = false;  // Whether a local replica has ever watched.
  absl::Status error_;
};

}  // namespace muster::collectives
