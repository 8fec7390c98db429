// The port of one call of one client. It finds the input and the output in the
// cheapest place there is: the call's own message, a shared buffer, or else the
// client, by courier.
//
// Its Session and the epoch share it. Only the event loop's thread may call it.

#ifndef MUSTER_SERVER_SESSION_PORT_H_
#define MUSTER_SERVER_SESSION_PORT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/time/time.h"
#include "collectives/bytes.h"
#include "collectives/port.h"
#include "server/courier.h"
#include "server/shared_buffer.h"

namespace muster::server {

class SessionPort final : public collectives::Port {
 public:
  // A tensor in a shared buffer, or none. It lies within the buffer.
  struct Place {
    std::shared_ptr<SharedBuffer> buffer;
    int64_t offset = 0;
  };

  // When the epoch is done with the call, `id` is added to `ended`.
  SessionPort(uint64_t id, Courier& courier, std::vector<uint64_t>& ended,
              std::optional<collectives::Bytes> input, Place input_place,
              Place output_place);
  // For a call without tensors.
  SessionPort(uint64_t id, Courier& courier, std::vector<uint64_t>& ended)
      : SessionPort(id, courier, ended, std::nullopt, Place(), Place()) {}

  void Answer(const collectives::Outcome& outcome,
              const collectives::Bytes& output) override;
  void Begin(const collectives::Outcome& outcome) override;
  Fetched Fetch(const collectives::Layout& input) override;
  collectives::Buffer Reserve(const collectives::Layout& output) override;
  void Deliver(const collectives::Layout& output,
               const collectives::Bytes& bytes) override;
  bool Backlogged() const override { return courier_.Backlogged(); }
  bool Stalled(absl::Time now) const override { return courier_.Stalled(now); }
  void Finish() override;
  void Fail(const absl::Status& error) override;
  void Warn(absl::string_view message) override;

  // For a call that has ended: returns whether the client has been told. It is
  // not told while frames still borrow its memory, unless that goes on too
  // long.
  bool Settle(absl::Time now);
  // Takes the client's memory back from any frames, and tells it now.
  void SettleNow();

 private:
  collectives::Buffer Lend(const Place& place,
                           const collectives::Layout& layout);
  std::byte* CollectedOutput();
  void Recall();
  void SendDone(const collectives::Outcome* outcome,
                const collectives::Bytes& output);

  const uint64_t id_;
  Courier& courier_;
  std::vector<uint64_t>& ended_;
  std::optional<collectives::Bytes> input_;
  Place input_place_;
  const Place output_place_;

  // Set if the output is small enough to go back whole, with Done.
  std::optional<collectives::Outcome> outcome_;
  collectives::Buffer collected_;

  std::weak_ptr<const void> lease_;  // Held by every loan.
  std::optional<absl::Time> patience_ends_;
  bool told_ = false;
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_SESSION_PORT_H_
