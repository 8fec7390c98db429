// What a replica hears of its groups' breaks outside any call, as v1::Watch
// describes it.
//
// A Session owns the table. All its methods need the connection's lock.

#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/session/call.h"
#include "client/session/connection.h"

namespace muster::client {

// Any thread may read it.
struct Watch {
  uint64_t id = 0;
  std::shared_ptr<const Subgroup> subgroup;
  // Runs under the connection's lock, once the group has broken.
  std::function<void(const Watch&)> on_broken;

  std::atomic<bool> broken = false;
  // These two are set before that. The second is when every live replica has
  // had the heartbeat timeout to hear, on the monotonic clock.
  absl::Status error;
  absl::Time patience_ends;
  // Whether the others go on without this replica's Heard.
  std::atomic<bool> left = false;
  std::atomic<bool> all_heard = false;
};

class Watches {
 public:
  explicit Watches(Connection& connection) : connection_(connection) {}

  // `error` is why the group takes no more calls, or OK.
  void Add(const std::shared_ptr<Watch>& watch, const absl::Status& error);
  void SendHeard(const Watch& watch);
  // How long a live replica may take to hear of a break.
  absl::Duration patience() const;

  void OnBroken(const v1::Broken& broken);
  void OnAllHeard(const v1::AllHeard& all_heard);
  void OnLost(absl::FunctionRef<absl::Status(const Subgroup*)> error_of);

 private:
  void Break(Watch& watch, const absl::Status& error);

  Connection& connection_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Watch>> watches_;
};

}  // namespace muster::client
