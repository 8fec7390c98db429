// The buffers of a call whose tensors are in host memory. It finds the input
// and the output in the cheapest place there is: the call's own message, a
// shared buffer, or else the client, a segment at a time.
//
// Its Session and its group share it. Only the event loop's thread may call it.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "absl/time/time.h"
#include "collectives/base/bytes.h"
#include "server/session/client_buffers.h"
#include "server/session/folding_client.h"
#include "server/session/shared_buffer.h"

namespace muster::server {

class HostBuffers final : public ClientBuffers {
 public:
  // A tensor in a shared buffer, or none. It lies within the buffer.
  struct Place {
    std::byte* data() const {
      return buffer ? buffer->data() + offset : nullptr;
    }

    std::shared_ptr<SharedBuffer> buffer;
    int64_t offset = 0;
    int64_t size = 0;
  };

  HostBuffers(Origin origin, std::optional<collectives::Bytes> input,
              Place input_place, Place output_place,
              std::weak_ptr<FoldingClient> folding_client);
  // For a call without tensors.
  explicit HostBuffers(Origin origin)
      : HostBuffers(std::move(origin), std::nullopt, Place(), Place(), {}) {}

  void Begin(const collectives::Outcome& outcome) override;
  PendingInput ReadInput(const collectives::Layout& input) override;
  collectives::Buffer Reserve(const collectives::Layout& output) override;
  std::optional<collectives::Buffer> Reclaim(
      const collectives::Bytes& input) override;
  void WriteOutput(const collectives::Layout& output,
                   const collectives::Bytes& bytes) override;
  Mapped mapped() const override;
  bool CanFold() const override {
    return !input_ && !outcome_ && !folding_client_.expired();
  }
  std::unique_ptr<collectives::Folders> OfferArea(
      const collectives::Call& call) override {
    return OfferAreaFor(call);
  }
  bool HasFolded() const override;
  bool Backlogged() const override { return transfer().Backlogged(); }
  bool Stalled(absl::Time now) const override;
  void Finish() override;
  void Fail(const absl::Status& error) override;

  // It waits for frames that borrow the client's memory, but not for long.
  bool Settle(absl::Time now, bool hurry) override;

  // These two are for a call that CanFold.
  const std::weak_ptr<FoldingClient>& folding_client() const {
    return folding_client_;
  }
  void Fold(uint64_t area,
            absl::Span<const collectives::Reduction> reductions) {
    folding_client_.lock()->Start(id(), area, reductions);
  }

 private:
  // Takes the client's memory back from any frames, and tells it now.
  void SettleNow();
  collectives::Buffer Lend(const Place& place,
                           const collectives::Layout& layout);
  std::byte* CollectedOutput();
  void Recall();

  std::optional<collectives::Bytes> input_;
  Place input_place_;
  const Place output_place_;
  const std::weak_ptr<FoldingClient> folding_client_;

  // Set if the output is small enough to go back whole, with Done.
  std::optional<collectives::Outcome> outcome_;
  collectives::Buffer collected_;

  std::weak_ptr<const void> loan_token_;  // Held by every loan.
  std::optional<absl::Time> patience_ends_;
};

}  // namespace muster::server
