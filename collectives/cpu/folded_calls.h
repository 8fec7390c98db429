// The all-reduces of a group on one worker that its replicas fold among
// themselves. That spreads the work over their cores, and saves the daemon's
// pass over tensors that it has not mapped.
//
// A call counts only once every replica has said that it is done, in a group
// that has not broken. The first such call takes the pipeline, while the
// replicas map their area.
//
// A CpuEngine owns it, and only its thread may call it.

#pragma once

#include <deque>
#include <memory>

#include "collectives/agreement/group_view.h"
#include "collectives/engine/call.h"
#include "collectives/plan/plan.h"

namespace muster::collectives {

class FoldedCalls {
 public:
  explicit FoldedCalls(const GroupView& view) : view_(view) {}

  // Returns whether it has taken the call, as Engine::Add.
  bool TryAdd(Call& call, const Plan& plan);

  bool has_finished() const;
  // The oldest call, if it has finished. Or null.
  Call* TakeFinished();

 private:
  bool Suits(const Call& call, const Plan& plan) const;

  const GroupView& view_;
  std::unique_ptr<Folders> folders_;
  std::deque<Call*> calls_;
};

}  // namespace muster::collectives
