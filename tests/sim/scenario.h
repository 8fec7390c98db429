// All that a simulated run depends on: the cluster, the job and the faults. A
// plain value.

#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "cluster/spec/spec.h"
#include "collectives/engine/frame.h"
#include "tests/sim/random.h"
#include "tests/sim/script.h"

namespace muster::sim {

inline constexpr absl::Duration kHeartbeatTimeout = absl::Seconds(5);
inline constexpr absl::Duration kCallTimeout = absl::Seconds(12);
inline constexpr absl::Duration kJoinTimeout = absl::Seconds(20);
// A freeze or a cut that is no longer than this must go unnoticed.
inline constexpr absl::Duration kBrief = absl::Seconds(3);

struct Fault {
  enum class Kind : uint8_t {
    kCrashReplica,
    kFreezeReplica,
    kAbort,  // The replica calls abort.
    kCrashDaemon,
    kStopDaemon,  // As by SIGTERM.
    kFreezeDaemon,
    kReset,    // Closes one connection between the host and `other`.
    kIsolate,  // Cuts the host off from all others.
    kSplit,    // Cuts the hosts up to it off from those after.
    kMute,     // Cuts only what it sends.
    kDeafen,   // Cuts only what it receives.
    kCutPair,  // Cuts it off from `other` alone.
    kStall,    // Holds up one connection with `other`, one way or both.
  };
  // Those before kStall, which has campaigns of its own.
  static constexpr int kKinds = 12;
  enum class Length : uint8_t { kShort, kLong, kEndless };
  static constexpr int kLengths = 3;

  bool hits_replica() const { return kind <= Kind::kAbort; }
  bool hits_pair() const {
    return kind == Kind::kReset || kind == Kind::kCutPair ||
           kind == Kind::kStall;
  }
  bool ends_daemon() const {
    return kind == Kind::kCrashDaemon || kind == Kind::kStopDaemon;
  }
  bool freezes() const {
    return kind == Kind::kFreezeReplica || kind == Kind::kFreezeDaemon;
  }
  bool cuts() const { return kind >= Kind::kIsolate; }
  bool harmless() const { return (freezes() || cuts()) && lasts <= kBrief; }
  // Whether it stops what one host sends to another.
  bool Cuts(int from, int to) const;

  Kind kind = Kind::kCrashReplica;
  // It strikes once this many messages have arrived, on all links together.
  int64_t at_message = 0;
  // Worker n runs on host n, and etcd or a lone resolver on the host after.
  int host = 0;
  int job = 0;
  int device = 0;  // Among that job's.
  int other = 0;
  // Until the restart, the thaw or the repair. A freeze always ends, and an
  // abort or a reset takes no time.
  absl::Duration lasts = absl::InfiniteDuration();
  // From that message until it strikes.
  absl::Duration delay;
  // Of kCrashReplica: the replica leaves in good order, but too early.
  bool orderly = false;
  // Of a freeze that is longer than kBrief: nobody may blame it all the same.
  bool blameless = false;
};

// Sees, and may change, what arrives at a worker.
struct Tap {
  // Returns whether to deliver it. `view` is the receiver's, and may be null.
  std::function<bool(int from, const cluster::View* view,
                     collectives::Frame& frame)>
      frame;
  std::function<void(int to, cluster::View& view)> view;
  // Whether etcd gives a new resolver no views.
  bool etcd_forgets = false;
};

struct Scenario {
  int workers() const { return static_cast<int>(devices.size()); }
  int hosts() const { return workers() + (resolver_alone || etcd ? 1 : 0); }
  // Or etcd's: the host without which no epoch begins.
  int resolver_host() const { return hosts() > workers() ? workers() : 0; }
  bool MayHaveResolver(int host) const {
    return etcd || host == resolver_host();
  }
  // In each job.
  int replicas() const;
  int jobs() const { return std::max(named_jobs, 1); }
  std::string NameOf(int job) const;
  // The worker's slot for that of the job's devices there.
  int SlotOf(int job, int worker, int device) const {
    return job * devices[worker] + device;
  }
  // What the replica on that device says of its job.
  cluster::Terms TermsOf(int job, int worker, int device) const;
  cluster::ClusterSpec Spec() const;
  std::string ToString() const;

  uint64_t seed = 0;
  std::vector<int> devices;  // By worker, for each job.
  // With none, there is the one job without a name.
  int named_jobs = 0;
  // Whether their replicas ask for ranks, and the members of subgroups for an
  // order, that do not go by worker.
  bool any_order = false;
  // Whether they start once they have their min_size.
  bool start_small = false;
  // Whether a reform after a timeout evicts those that it blames.
  bool evictions = false;
  bool resolver_alone = false;
  // Whether data links wait for a use even in a small cluster.
  bool lazy_links = false;
  // Whether the replicas of a group on one worker fold among themselves.
  bool replicas_fold = false;
  // Whether the workers, of which there are several, elect the resolver.
  bool etcd = false;
  cluster::Tuning tuning;
  absl::Duration latency = absl::Microseconds(100);
  // Now and then a message that is not on a data link is up to this much later.
  // Those decide who is in which epoch, so their order is where races lie.
  absl::Duration lag;
  // Daemons start at random within this time.
  absl::Duration stagger;

  // The job ends when this many steps are committed.
  int steps = 1;
  int min_size = 1;
  int most_length = 64;
  // The most that a replica computes before each step.
  absl::Duration pause;
  // Whether steps also have subgroups, and rings of sends.
  bool subgroups = false;
  bool rings = false;
  // Whether replicas watch the world, and give some calls to a delegate.
  bool delegates = false;
  // Whether some reforms are interrupted, and repeated at once.
  bool interruptions = false;
  // Replicas do not commit or recover. Each quits at its first error, in a way
  // of its own, whatever it has in flight. A daemon's turns count as messages,
  // so that faults also strike calls that send none.
  bool fragile = false;
  // In place of random ones.
  std::optional<Script> script;

  std::vector<Fault> faults;
  Tap tap;
};

std::string ToString(const Fault& fault);

// Without faults.
Scenario RandomScenario(uint64_t seed, int workers);

// Picks the victim and the exact duration.
Fault MakeFault(const Scenario& scenario, Fault::Kind kind,
                Fault::Length length, int64_t at_message, Random& random);

}  // namespace muster::sim
