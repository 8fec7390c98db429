// What the buffers of a client's calls have in common, wherever their tensors
// are: they tell the client how its call goes.
//
// Its Session and its group share it. Only the event loop's thread may call it.

#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <utility>

#include "collectives/engine/call_buffers.h"
#include "server/session/segment_transfer.h"

namespace muster::server {

class ClientBuffers : public collectives::CallBuffers {
 public:
  // The client's call, and the way to the client.
  struct Origin {
    uint64_t id = 0;
    SegmentTransfer& transfer;
    // Runs once, when the group is done with the call.
    std::function<void()> on_end;
  };

  void Answer(const collectives::Outcome& outcome,
              const collectives::Bytes& output) final;
  void Warn(absl::string_view message) final;

  // For a client that has said what they are.
  void LeaveOutputsUnlisted() { lists_outputs_ = false; }

  void SetOverdue() { overdue_ = true; }
  bool Overdue() const override { return overdue_; }
  // For a call that the program does not wait for straight away.
  void SetAsynchronous() { awaited_ = false; }
  // It makes no difference to any other.
  void SetAwaited(bool awaited) {
    if (awaited_) awaited_ = awaited;
  }
  bool Awaited() const final { return awaited_.value_or(true); }
  void Advance(collectives::Progress progress) {
    progress_ = std::max(progress_, progress);
  }
  collectives::Progress progress() const override { return progress_; }

  // For a call that has ended: tells the client once nothing uses its memory,
  // and returns whether it has been told. In a `hurry`, the session has ended.
  virtual bool Settle(absl::Time now, bool hurry) = 0;

 protected:
  explicit ClientBuffers(Origin origin) : origin_(std::move(origin)) {}

  uint64_t id() const { return origin_.id; }
  SegmentTransfer& transfer() const { return origin_.transfer; }
  bool told() const { return told_; }

  void NoteEnd() const { origin_.on_end(); }
  void SendPlanned(const collectives::Outcome& outcome);
  void SendDone(const collectives::Outcome* outcome,
                const collectives::Bytes& output);
  // As in v1::Done.
  void SendError(const absl::Status& error, bool still_running = false);

 private:
  const Origin origin_;
  bool lists_outputs_ = true;
  bool overdue_ = false;
  std::optional<bool> awaited_;  // Only of an asynchronous call.
  collectives::Progress progress_ = collectives::Progress::kNone;
  bool told_ = false;
};

}  // namespace muster::server
