// A replica's conversation with its daemon: it joins epochs, and starts calls
// and waits for them. A Group, its subgroups and its futures share it.
// Thread-safe.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/session/call_table.h"
#include "client/session/connection.h"
#include "client/session/extra_checks.h"
#include "client/session/gpu_memory_client.h"
#include "client/session/held_calls.h"
#include "client/session/host_memory_client.h"
#include "client/session/stack_responder.h"
#include "client/session/watches.h"

namespace muster::client {

class Session final : private Connection::Handler {
 public:
  // `address` is for messages, and `timeout` for whatever is given none.
  static std::shared_ptr<Session> Create(std::unique_ptr<Channel> channel,
                                         std::string address,
                                         absl::Duration timeout,
                                         ExtraChecks checks);

  // It adds what concerns the process, and the session itself.
  absl::Status Attach(v1::Attach attach);
  // After that has failed, as v1::Joined::transient.
  bool may_ask_again();
  // Whether any reply has come, and so a daemon took the channel.
  bool heard();
  // Keeps `daemons` until the session closes.
  void Own(std::shared_ptr<void> daemons);

  Position position();
  std::vector<std::string> members();
  const std::string& job() const { return job_; }
  const std::string& device() const { return device_; }
  std::optional<Gpu> gpu() const;

  std::shared_ptr<Call> Start(CallSpec spec);
  // Returns whether the call is done, or else has got as far as was asked.
  enum class Until : uint8_t { kDone, kAgreed };
  bool Wait(const Call& call, absl::Duration most, Until until = Until::kDone);
  void Cancel(const Call& call);
  // `notify` runs once the call is done, perhaps under the lock.
  void WhenDone(Call& call, std::function<void()> notify);
  void Report(Call& check, CheckEvent event);

  // `watch` lacks only its id.
  void StartWatch(const std::shared_ptr<Watch>& watch);
  void SendHeard(const Watch& watch);
  // Waits until all have heard of its break, or have had the time to.
  void AwaitAllHeard(const Watch& watch);
  // How long that is.
  absl::Duration patience();

  // As the methods of Group.
  absl::StatusOr<Tensor> Empty(const Shape& shape, DType dtype);
  absl::Status Reform(int min_size, std::optional<absl::Duration> timeout,
                      absl::Span<const int> excluded);
  absl::StatusOr<int> CountJoiners();
  void Close();

  // A null `subgroup` stands for the group that connected.
  void Abort(const Subgroup* subgroup, absl::string_view reason);
  // Breaks the group as closing it with unfinished calls would.
  void AnnounceLeaving(const Subgroup* subgroup);
  // `open` lacks only its id and its timeout.
  absl::StatusOr<std::shared_ptr<const Subgroup>> Open(
      const Subgroup* parent, v1::OpenGroup open,
      std::optional<absl::Duration> timeout);
  void Close(const Subgroup& subgroup, bool failed = false);
  // How many calls have failed for the loss of a peer or of the daemon.
  int64_t losses() const { return ABSL_TS_UNCHECKED_READ(calls_).losses(); }

  // An error in a forked child, where no other method touches anything.
  absl::Status CheckProcess() const;

 private:
  Session(std::unique_ptr<Channel> channel, std::string address,
          absl::Duration timeout, ExtraChecks checks);
  ~Session();

  void Submit(CallSpec spec, const std::shared_ptr<Call>& call);
  absl::Status Join(v1::Request& request)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(connection_.mutex);

  void OnReply(const v1::Reply& reply) override;
  absl::Status ExplainLoss(absl::string_view event) const override;
  void OnLost() override;
  bool HasCalls() const override;
  Connection::Work DoSomeWork() override;
  void ReleaseUnusedMemory() override;

  const uint64_t generation_;
  const absl::Duration timeout_;
  const ExtraChecks checks_;
  Connection connection_;
  HostMemoryClient host_;
  // These three are constant once it has attached. The last may be null.
  std::string job_;
  std::string device_;
  std::unique_ptr<GpuMemoryClient> gpu_;

  CallTable calls_ ABSL_GUARDED_BY(connection_.mutex);
  Watches watches_ ABSL_GUARDED_BY(connection_.mutex);
  StackResponder stack_responder_ ABSL_GUARDED_BY(connection_.mutex);
  v1::Joined joined_ ABSL_GUARDED_BY(connection_.mutex);
  absl::Status join_result_ ABSL_GUARDED_BY(connection_.mutex);
  bool may_ask_again_ ABSL_GUARDED_BY(connection_.mutex) = false;
  bool joining_ ABSL_GUARDED_BY(connection_.mutex) = false;
  // The daemon answers a request even if the wait for it was interrupted.
  int joins_unanswered_ ABSL_GUARDED_BY(connection_.mutex) = 0;
  // The connection's last id at that time.
  std::optional<uint64_t> join_interrupted_at_
      ABSL_GUARDED_BY(connection_.mutex);
  int64_t counts_asked_ ABSL_GUARDED_BY(connection_.mutex) = 0;
  int64_t counts_answered_ ABSL_GUARDED_BY(connection_.mutex) = 0;
  int joiners_ ABSL_GUARDED_BY(connection_.mutex) = 0;
  std::shared_ptr<void> daemons_ ABSL_GUARDED_BY(connection_.mutex);

  HeldCalls held_;  // Last, as its thread uses the others.
};

}  // namespace muster::client
