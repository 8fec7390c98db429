#include "server/daemon/spin_policy.h"

#include <sched.h>

#include <algorithm>
#include <bitset>
#include <optional>

#include "cluster/spec/stall_clock.h"

namespace muster::server {
namespace {

constexpr absl::Duration kSpin = absl::Microseconds(500);
// A yield that takes this long has let another thread work.
constexpr absl::Duration kOthersWork = absl::Microseconds(5);
constexpr absl::Duration kMovePeriod = absl::Milliseconds(1);

// If the thread may run there. It stays free to run wherever it could before.
void MoveToCore(int core) {
  cpu_set_t allowed;
  if (core < 0 || core >= CPU_SETSIZE ||
      sched_getaffinity(0, sizeof(allowed), &allowed) != 0 ||
      !CPU_ISSET(core, &allowed)) {
    return;
  }
  cpu_set_t only;
  CPU_ZERO(&only);
  CPU_SET(core, &only);
  sched_setaffinity(0, sizeof(only), &only);
  sched_setaffinity(0, sizeof(allowed), &allowed);
}

}  // namespace

bool SpinPolicy::Spins(absl::Time now) {
  return now - last_work_ < kSpin && guard_.MaySpin(now) &&
         quota_.AllowsSpinning(now);
}

void SpinPolicy::Yield(Sessions sessions) {
  const absl::Time start = cluster::MonotonicNow();
  sched_yield();
  const absl::Time end = cluster::MonotonicNow();
  // A replica that computes on this core between its calls is no bad neighbour.
  if (end - start < kSpin ||
      std::any_of(sessions.begin(), sessions.end(), [](const auto& session) {
        return session->may_be_asleep();
      })) {
    guard_.Record(start, end);
  }
  if (end < next_move_) return;
  if (end - start >= kOthersWork) {
    JoinReplicas(end, sessions);
  } else {
    InviteReplica(end, sessions);
  }
}

void SpinPolicy::JoinReplicas(absl::Time now, Sessions sessions) {
  const int own = sched_getcpu();
  std::optional<int> theirs;
  for (const std::unique_ptr<Session>& session : sessions) {
    if (const std::optional<int> core = session->waiting_core()) theirs = core;
    if (theirs == own) return;
  }
  if (!theirs) return;
  next_move_ = now + kMovePeriod;
  MoveToCore(*theirs);
}

void SpinPolicy::InviteReplica(absl::Time now, Sessions sessions) {
  const int own = sched_getcpu();
  std::bitset<CPU_SETSIZE> taken;
  Session* crowded = nullptr;
  for (const std::unique_ptr<Session>& session : sessions) {
    const int core = session->waiting_core().value_or(-1);
    if (core == own) return;
    if (core < 0 || core >= CPU_SETSIZE) continue;
    if (taken[core]) crowded = session.get();
    taken[core] = true;
  }
  if (crowded == nullptr) return;
  next_move_ = now + kMovePeriod;
  crowded->Invite();
}

}  // namespace muster::server
