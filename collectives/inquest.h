// Finds out whom a slow call waits for: to warn of it, and to name the right
// ranks when its timeout runs out.
//
// A worker sends its row only when all its replicas have arrived, so a missing
// row does not say which of them is missing. Before it blames anyone, this
// worker asks. A replica that is absent because it waits for another passes the
// blame on to that one. It looks into one call at a time.
//
// An Epoch owns it, and only its thread may call it.

#ifndef MUSTER_COLLECTIVES_INQUEST_H_
#define MUSTER_COLLECTIVES_INQUEST_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/frame.h"
#include "collectives/journal.h"
#include "collectives/mismatch.h"
#include "collectives/roll_call.h"
#include "collectives/roster.h"

namespace muster::collectives {

// When a wait first earns a warning, and how long until the next.
inline constexpr absl::Duration kFirstWarning = absl::Seconds(10);
inline constexpr absl::Duration kNextWarning = absl::Seconds(60);

// What has become of a rank. The error is OK until it leaves.
struct Exit {
  absl::Status error;  // For its partners.
  std::string deed;    // As in Departure.
};

class Inquest {
 public:
  using Holdup = Testimony::Holdup;
  // What keeps a local replica, by its world rank, outside this group's calls.
  using Elsewhere = std::function<std::optional<Holdup>(int, absl::Time now)>;

  // `activity` is by local replica and `exits` by rank. All that it is given by
  // reference must outlive it.
  Inquest(const Roster& roster, const RollCall& roll_call,
          const std::vector<Activity>& activity, const std::vector<Exit>& exits,
          Elsewhere elsewhere, Outbox& outbox)
      : roster_(roster),
        roll_call_(roll_call),
        activity_(activity),
        exits_(exits),
        elsewhere_(std::move(elsewhere)),
        outbox_(outbox) {}

  // These two return DEADLINE_EXCEEDED when the group must break.
  absl::Status Tick(absl::Time now);
  absl::Status Hear(int worker, Testimony testimony, absl::Time now);

  Testimony Testify(const Inquiry& inquiry, absl::Time now) const;
  // For another group's inquest: the calls of this one that keep a replica.
  std::optional<Holdup> TestifyElsewhere(int local, absl::Time now) const;

 private:
  struct Case {
    int64_t serial = 0;  // The call's.
    absl::Time closes;
    // By worker. Nothing while its answer is awaited.
    std::vector<std::optional<Testimony>> testimonies;
    int awaited = 0;
  };

  std::optional<Holdup> StallOf(int local, absl::Time now) const;
  // Within its own group, a roll call is no excuse for missing another call.
  std::optional<Holdup> WaitOf(int local, bool own_group) const;
  std::string DescribeWait(const Call& call, int rank, bool own_group) const;

  const Call* FindCall(int64_t serial) const;
  void Open(const Call& call, absl::Time now);
  absl::Status Close(absl::Time now);
  std::vector<Finding> FindingsOf(const Call& call, const Case& closed) const;
  // These two are by rank.
  std::vector<const Holdup*> HoldupsIn(const Case& closed) const;
  std::vector<bool> AwaitedBy(const Call& call,
                              const std::vector<const Holdup*>& holdups) const;

  const Roster& roster_;
  const RollCall& roll_call_;
  const std::vector<Activity>& activity_;
  const std::vector<Exit>& exits_;
  const Elsewhere elsewhere_;
  Outbox& outbox_;

  std::optional<Case> case_;
  int64_t inquiries_ = 0;
  absl::Time warned_at_ = absl::InfinitePast();
  int64_t warned_of_ = 0;
};

}  // namespace muster::collectives

#endif  // MUSTER_COLLECTIVES_INQUEST_H_
