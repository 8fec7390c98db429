// What the event loop's thread does between one piece of work and the next:
// whether it spins or sleeps, and on which core. Only that thread may call it.

#pragma once

#include <memory>

#include "absl/time/time.h"
#include "absl/types/span.h"
#include "collectives/base/cpu_quota.h"
#include "proto/shm/spin_guard.h"
#include "server/session/session.h"

namespace muster::server {

class SpinPolicy {
 public:
  using Sessions = absl::Span<const std::unique_ptr<Session>>;

  void NoteWork(absl::Time now) { last_work_ = now; }
  // Whether to look for more work rather than sleep.
  bool Spins(absl::Time now);

  // Between two looks.
  void Yield(Sessions sessions);

 private:
  // The scheduler leaves a spinning thread where it is, even behind another
  // daemon while its own replicas wait on an idle core. So one that finds its
  // core in use moves to theirs, which also has their tensors in its cache.
  void JoinReplicas(absl::Time now, Sessions sessions);
  // Nor does it part two replicas that take turns on one core, while the daemon
  // spins alone on another. Their work would take twice as long, so one is
  // asked over.
  void InviteReplica(absl::Time now, Sessions sessions);

  proto::SpinGuard guard_;
  collectives::CpuQuota quota_;
  absl::Time last_work_ = absl::InfinitePast();
  absl::Time next_move_ = absl::InfinitePast();
};

}  // namespace muster::server
