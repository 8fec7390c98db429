// A replica's unfinished calls, and what the daemon's replies do to them.
//
// A Session owns it. All methods but `losses` need the connection's lock.

#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/status/status.h"
#include "client/session/call.h"
#include "client/session/connection.h"
#include "client/session/folds.h"
#include "client/session/site_table.h"

namespace muster::client {

// A replica's place in its epoch.
struct Position {
  int rank = 0;
  int size = 0;
  int64_t epoch = 0;
  int64_t committed = 0;
};

// What a replica says of its delegate's call. Only the first may come before
// the check has been agreed.
enum class CheckEvent : uint8_t { kLaunched, kFinished, kOverdue };

class CallTable {
 public:
  // `on_release` runs whenever a call has let go of its memory.
  CallTable(Connection& connection, std::function<void()> on_release)
      : connection_(connection),
        on_release_(std::move(on_release)),
        folds_(connection) {}

  void OnJoined(const v1::Joined& joined);
  const Position& position() const { return position_; }
  const std::vector<std::string>& members() const { return members_; }
  // Why the group can take no more calls, if it cannot. Here and below, a null
  // `subgroup` stands for the group that connected.
  absl::Status ErrorOf(const Subgroup* subgroup) const;

  // Sends a call whose request lacks only its id, or else ends it at once.
  void Send(const std::shared_ptr<Call>& call, v1::Request& request);
  // For a request that the caller sends itself. Returns its id.
  uint64_t Add(const std::shared_ptr<Call>& call);
  void Cancel(const Call& call);
  void Abort(const Subgroup* subgroup, absl::string_view reason);
  // Of a check, which ends here at its agreement. The daemon keeps it until it
  // is finished.
  void Report(Call& check, CheckEvent event);

  // The call waits in HeldCalls, and Send comes later.
  void NoteHeld(const Call& call) { held_.insert(&call); }
  // Those that are held now are to fail, as their epoch is over.
  void OutdateHeld() { outdated_.merge(held_); }
  bool has_outdated() const { return !outdated_.empty(); }
  // The daemon does not know of a held call. So when the time of one runs out,
  // the call that it waits for times out, and names whoever holds it up.
  void ReportOverdue(Claim::Order order);

  // It ignores a reply that is not about a call.
  void OnReply(const v1::Reply& reply);
  Connection::Work DoSomeWork() { return folds_.DoSomeWork(); }
  // Ends those that the daemon had, with the connection's error.
  void OnLost();

  // The ids of those that a thread waits for, itself or through a held call.
  std::vector<uint64_t> Awaited() const;
  // Whether the daemon has none.
  bool empty() const { return calls_.empty(); }
  // How many have failed for the loss of a peer or of the daemon.
  int64_t losses() const { return losses_; }

 private:
  bool holds_any() const { return !held_.empty() || !outdated_.empty(); }
  // Stops counting the call as held, and returns why it cannot be sent, if so.
  absl::Status Admit(const Call& call);
  void SendOverdue(uint64_t id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex);
  void OnOpened(const v1::GroupOpened& opened);
  void OnPlanned(const v1::Planned& planned);
  void OnPull(const v1::Pull& pull)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex);
  void OnOutput(const v1::Output& output, const std::string& data)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex);
  void OnFold(const v1::Fold& fold);
  void OnDone(const v1::Done& done, const std::string& data);
  Call* FindLive(uint64_t id) const;
  void GiveUpIf(const absl::Status& error, Call& call);
  // The first is for a call that the daemon has had, and the second for any.
  void Finish(Call& call, const absl::Status& status);
  void End(Call& call, const absl::Status& status);

  Connection& connection_;
  const std::function<void()> on_release_;
  Position position_;
  std::vector<std::string> members_;  // Their names.
  int64_t inline_bytes_ = 0;
  SiteTable sites_;
  Folds folds_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<Call>> calls_;
  absl::flat_hash_set<const Call*> held_;
  absl::flat_hash_set<const Call*> outdated_;
  // The errors with which calls ahead of those found their groups broken.
  absl::flat_hash_map<Claim::Order, absl::Status> breakages_;
  std::atomic<int64_t> losses_ = 0;
};

}  // namespace muster::client
