// A worker's devices, and the replicas that hold them, in whichever jobs. A
// Node owns it.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "cluster/resolver/view.h"
#include "collectives/base/limits.h"
#include "collectives/base/warning_timer.h"
#include "server/worker/network.h"

namespace muster::server {

// A replica's place in a new epoch.
struct JoinResult {
  int rank = 0;
  std::shared_ptr<const cluster::View> view;
  int64_t inline_bytes = 0;
};

// How the worker answers a replica. No method blocks or calls back into it.
class Listener {
 public:
  virtual ~Listener() = default;
  // Answers Attach or Reform. After a failed Attach the replica must Detach.
  virtual void OnJoined(const absl::StatusOr<JoinResult>& result) = 0;
  // Says whom a long Attach or Reform waits for.
  virtual void OnWaiting(absl::string_view message) = 0;
  // Returns whether the replica is one that answers, by Node::OnStack.
  virtual bool AskForStack() { return false; }
};

// muster.v1.Attach explains the fields.
struct AttachRequest {
  struct Launch {
    std::string id;  // Empty without a launcher.
    int size = 0;
    int rank = 0;
    bool on_one_host = false;
    bool one_replica_each = false;
  };

  std::string device;
  std::string host;
  int pid = 0;
  absl::Duration timeout = collectives::kDefaultTimeout;
  std::string label;
  std::string job;
  std::string name;
  cluster::Terms terms;
  Launch launch;
};

absl::Status Validate(const AttachRequest& request);

struct Replica {
  bool has_joined() const { return state.epoch > 0; }

  cluster::Report::Replica state;
  Listener* listener = nullptr;
  // With its text safe to print.
  AttachRequest request;
  // Its rank in its job's current view, or else why it has none.
  absl::StatusOr<int> rank;
  // Of its wait for an epoch.
  absl::Time asked;
  absl::Duration timeout;
  collectives::WarningTimer warning;
  // Whether it has repeated its request, and is not answered until Confirm.
  bool repeats = false;
  // Whether its request is kept from the resolver; see device_contest.h.
  bool contested = false;
};

class DeviceTable {
 public:
  // `self` must outlive it.
  explicit DeviceTable(const Identity& self)
      : self_(self), replicas_(self.devices.size()) {}

  // The devices of which the request would take any, or else what is wrong with
  // the one that it names.
  absl::StatusOr<std::vector<int>> Acceptable(
      const AttachRequest& request) const;
  // ALREADY_EXISTS, for devices that are all held.
  absl::Status ExplainHeld(const std::vector<int>& devices) const;

  // The device is free, and `listener` must last until it is again.
  Replica& Take(int device, AttachRequest request, Listener& listener);
  void Free(int device) { replicas_[device].reset(); }

  int size() const { return self_.devices.size(); }
  std::optional<Replica>& operator[](int device) { return replicas_[device]; }
  const std::optional<Replica>& operator[](int device) const {
    return replicas_[device];
  }
  auto begin() const { return replicas_.begin(); }
  auto end() const { return replicas_.end(); }

 private:
  const Identity& self_;
  std::vector<std::optional<Replica>> replicas_;
  uint64_t incarnations_ = 0;
};

}  // namespace muster::server
