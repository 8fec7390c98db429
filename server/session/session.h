// One client's life on one device: turns its requests into the worker's events,
// whichever way they come. It trusts nothing in them. A bad argument fails the
// call, and a request that makes no sense ends the session.
//
// Only the event loop's thread may call it.

#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/time/time.h"
#include "collectives/base/bytes.h"
#include "muster/v1/worker.pb.h"
#include "proto/shm/unique_fd.h"
#include "server/loop/event_loop.h"
#include "server/session/client_watcher.h"
#include "server/session/folding_client.h"
#include "server/session/gpu_shares.h"
#include "server/session/host_buffers.h"
#include "server/session/segment_transfer.h"
#include "server/session/shared_buffer.h"
#include "server/worker/node.h"

namespace muster::server {

inline constexpr int kMaxSharedBuffers = 16384;

class Session : protected ReplyWriter, private Listener {
 public:
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  // Handles what has come in or become due. Returns whether there was anything.
  virtual bool Poll();
  // Lets the client see the replies so far.
  virtual void Flush() {}
  // Returns false if there is more to Poll. Otherwise the client's next request
  // wakes the event loop, until WakeUp.
  virtual bool PrepareToSleep() { return true; }
  virtual void WakeUp() {}
  virtual void Tick();
  // The core on which a client on this host waits for a call, if one does.
  virtual std::optional<int> waiting_core() const { return std::nullopt; }
  // Asks such a client to come over to the daemon's core.
  virtual void Invite() {}
  // Whether the client may have gone to sleep for want of a reply.
  virtual bool may_be_asleep() const { return true; }

  // Leaves the group. `how` completes "rank 2 ...", and the client gets
  // `status`.
  void End(const absl::Status& status, absl::string_view how);

  bool ended() const { return state_ >= State::kEnding; }
  // Whether the client has been told so, which waits for NCCL to let go of its
  // memory. Poll it until then.
  bool gone() const { return state_ == State::kGone; }
  // Whether Poll has something to wait for that will wake nobody.
  bool settling() const {
    return !ended_calls_.empty() || (gpu_ != nullptr && !calls_.empty());
  }

 protected:
  // `gpus` is null on a worker without any. The last two are from the channel
  // that it shares with a local client, or null.
  Session(EventLoop& loop, Node& node, collectives::Gpus* gpus,
          std::shared_ptr<Staging> staging,
          const std::atomic<uint32_t>* abandoned = nullptr);

  void Handle(const v1::Request& request, collectives::Bytes data);
  void Share(uint64_t id, proto::UniqueFd fd);
  // The client will send no more, but awaits the ends of its calls.
  void EndOfRequests() { requests_ended_ = true; }
  // Ends the session of a client that has broken the protocol.
  void Dismiss(const absl::Status& status);

  static absl::Status MalformedRequest();

  bool in_call() const { return !calls_.empty(); }
  EventLoop& loop() const { return loop_; }
  // Whether the client promised to answer pulses, and has stopped.
  bool IsSilent() const;

 private:
  enum class State : uint8_t {
    kNew,        // It awaits the Attach.
    kAttaching,  // It waits for its first epoch, and holds other requests back.
    kRefused,    // That has failed with end_status_, and it is about to end.
    kJoined,
    kReforming,
    kEnding,  // It has left its groups, and has yet to send end_status_.
    kGone,
  };

  // Tells the client why the session ends, and lets go of it.
  virtual void Hangup(const absl::Status& status) = 0;

  // Of a client on this host, as the kernel numbers it for this process. It is
  // 0 for one in a PID namespace that this one cannot see into.
  virtual int local_pid() const { return 0; }
  // The Unix socket of a client that shares a channel.
  virtual std::optional<int> local_socket() const { return std::nullopt; }

  void OnJoined(const absl::StatusOr<JoinResult>& result) override;
  void OnWaiting(absl::string_view message) override;
  bool AskForStack() override;

  // It needs a device.
  Job& job() { return node_.JobOf(*device_); }
  // Answers an Attach or a Reform.
  void Refuse(const absl::Status& error, bool transient);
  absl::Status Dispatch(const v1::Request& request, collectives::Bytes data);
  absl::Status Attach(const v1::Attach& attach);
  absl::Status Submit(const v1::Call& call, collectives::Bytes data);
  absl::Status Reform(const v1::Reform& reform);
  absl::Status Open(const v1::OpenGroup& open);
  void Abort(const v1::Abort& abort);
  void OnProgress(const v1::Progress& progress);
  void Watch(const v1::Watch& watch);
  void OnHeard(const v1::Heard& heard);
  void OnStackAnswer(const v1::StackAnswer& answer);
  // Gives a call the site that its id stands for, or else defines that.
  absl::Status ResolveSite(uint32_t id, collectives::Site& site);
  absl::Status CheckUnused(uint64_t id);
  absl::Status Locate(const v1::Place& place, const collectives::Specs& specs,
                      HostBuffers::Place& found) const;
  void SendPulse();
  void Settle();
  void HangUpOnceSettled();
  ClientBuffers::Origin OriginOf(uint64_t id);
  // The error is the call's refusal.
  absl::StatusOr<std::shared_ptr<ClientBuffers>> MakeBuffers(
      const v1::Call& call, const collectives::Submission& submission);

  EventLoop& loop_;
  Node& node_;
  collectives::Gpus* const gpus_;
  SegmentTransfer transfer_;
  const std::atomic<uint32_t>* const abandoned_;

  State state_ = State::kNew;
  std::optional<int> device_;
  absl::Status end_status_;
  bool requests_ended_ = false;
  bool answers_stack_queries_ = false;
  std::vector<collectives::Site> sites_;  // By id.

  // Requests that came behind an Attach that has yet to be answered.
  std::deque<std::pair<v1::Request, collectives::Bytes>> held_;
  int64_t held_bytes_ = 0;

  absl::flat_hash_map<uint64_t, std::shared_ptr<ClientBuffers>> calls_;
  std::vector<uint64_t> ended_calls_;
  absl::flat_hash_map<uint64_t, std::shared_ptr<SharedBuffer>> buffers_;
  // By group.
  absl::flat_hash_map<uint64_t, std::weak_ptr<ClientWatcher>> watchers_;
  // Null unless the client is on this host and its device is a GPU.
  std::unique_ptr<GpuShares> gpu_;
  std::shared_ptr<FoldingClient> folding_;  // Null unless it can fold.

  absl::Time ticked_;
  std::optional<absl::Time> next_pulse_;  // If the client asked for pulses.
  // Counted in ticks, so that the daemon's own stalls are not held against it.
  absl::Duration silence_;
};

}  // namespace muster::server
