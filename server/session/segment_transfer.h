// Carries segments between the daemon and one client: through the staging area
// if they share memory, and otherwise in the messages themselves.
//
// The daemon asks for each segment when it needs it, and the client answers
// whatever it is asked, in order. So a client's calls cannot block each other.
//
// A Session owns it, and only the event loop's thread may call it.

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "collectives/base/bytes.h"
#include "collectives/engine/call_buffers.h"
#include "collectives/tensor/layout.h"
#include "muster/v1/worker.pb.h"
#include "server/loop/event_loop.h"
#include "server/session/staging.h"

namespace muster::server {

void Encode(const collectives::Layout& layout,
            google::protobuf::RepeatedPtrField<v1::Region>& regions);

// The way to a client. No method blocks or calls back.
class ReplyWriter {
 public:
  virtual void Send(const v1::Reply& reply, const collectives::Bytes& data) = 0;
  // The bytes that have been sent but have yet to leave the daemon.
  virtual int64_t backlog() const = 0;

 protected:
  ~ReplyWriter() = default;
};

class SegmentTransfer {
 public:
  // `staging` may be null.
  SegmentTransfer(const EventLoop& loop, ReplyWriter& writer,
                  std::shared_ptr<Staging> staging);

  void Send(const v1::Reply& reply, const collectives::Bytes& data = {}) {
    writer_.Send(reply, data);
  }

  // As the methods of CallBuffers.
  collectives::CallBuffers::PendingInput Pull(uint64_t call,
                                              const collectives::Layout& input);
  collectives::Buffer Reserve(int64_t size);
  std::optional<collectives::Buffer> Reclaim(
      const collectives::Bytes& pulled) const;
  void Push(uint64_t call, const collectives::Layout& output,
            const collectives::Bytes& bytes);
  bool Backlogged() const;
  bool Stalled(absl::Time now) const;

  // The client's answers. An error means that it has broken the protocol.
  absl::Status OnInput(collectives::Bytes data);
  absl::Status OnTaken();

  bool awaits_input() const { return !pulls_.empty(); }
  int64_t backlog() const { return writer_.backlog(); }

 private:
  struct PendingPull {
    int64_t size = 0;
    std::optional<collectives::Bytes> slot;
    // Expires if the call fails meanwhile.
    std::weak_ptr<std::optional<collectives::Bytes>> result;
  };

  bool IsOwed() const;
  std::optional<collectives::Buffer> Stage(int64_t size);

  const EventLoop& loop_;
  ReplyWriter& writer_;
  const std::shared_ptr<Staging> staging_;

  std::deque<PendingPull> pulls_;
  std::deque<collectives::Bytes> untaken_;
  int64_t untaken_bytes_ = 0;
  // When the client last answered, or last owed nothing.
  absl::Time answered_;
};

}  // namespace muster::server
