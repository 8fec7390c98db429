#include "server/session/host_buffers.h"

#include <algorithm>

namespace muster::server {
namespace {

using collectives::Buffer;
using collectives::Bytes;
using collectives::Layout;
using collectives::Outcome;

constexpr int64_t kMostCollectedBytes = int64_t{1} << 20;
// A loan that lasts longer is on a slow link, or on its way to a frozen peer.
constexpr absl::Duration kLoanPatience = absl::Milliseconds(200);

}  // namespace

HostBuffers::HostBuffers(Origin origin, std::optional<Bytes> input,
                         Place input_place, Place output_place,
                         std::weak_ptr<FoldingClient> folding_client)
    : ClientBuffers(std::move(origin)),
      input_(std::move(input)),
      input_place_(std::move(input_place)),
      output_place_(std::move(output_place)),
      folding_client_(std::move(folding_client)) {}

void HostBuffers::Begin(const Outcome& outcome) {
  // The client has yet to make the input that the plan needs.
  if (!outcome.inputs.empty() ||
      std::count(outcome.densified.begin(), outcome.densified.end(), true) >
          0) {
    input_.reset();
    input_place_ = {};
  }
  if (input_ && output_place_.buffer == nullptr &&
      collectives::BytesOf(outcome.outputs) <= kMostCollectedBytes) {
    outcome_ = outcome;
    return;
  }
  SendPlanned(outcome);
}

collectives::CallBuffers::PendingInput HostBuffers::ReadInput(
    const Layout& input) {
  const auto at_hand = [](Bytes bytes) {
    return std::make_shared<const std::optional<Bytes>>(std::move(bytes));
  };
  if (input_) return at_hand(input.Extract(*input_));
  if (input_place_.buffer == nullptr) return transfer().Pull(id(), input);
  if (input.contiguous()) return at_hand(Lend(input_place_, input).Seal());
  Buffer copy = Buffer::Allocate(input.size());
  input.Collect(input_place_.data(), copy.data);
  return at_hand(std::move(copy).Seal());
}

Buffer HostBuffers::Reserve(const Layout& output) {
  if (output_place_.buffer != nullptr && output.contiguous()) {
    return Lend(output_place_, output);
  }
  return transfer().Reserve(output.size());
}

std::optional<Buffer> HostBuffers::Reclaim(const Bytes& input) {
  if (output_place_.buffer != nullptr) return std::nullopt;
  return transfer().Reclaim(input);
}

void HostBuffers::WriteOutput(const Layout& output, const Bytes& bytes) {
  if (outcome_) return output.Spread(bytes, CollectedOutput());
  if (output_place_.buffer == nullptr)
    return transfer().Push(id(), output, bytes);
  output.Spread(bytes, output_place_.data());
}

collectives::CallBuffers::Mapped HostBuffers::mapped() const {
  const Bytes::Piece shared(input_place_.data(), input_place_.size);
  return {input_ ? Bytes::Piece(input_->data(), input_->size()) : shared,
          output_place_.data()};
}

bool HostBuffers::HasFolded() const {
  const std::shared_ptr<FoldingClient> client = folding_client_.lock();
  return client != nullptr && !client->IsFolding(id());
}

bool HostBuffers::Stalled(absl::Time now) const {
  const std::shared_ptr<FoldingClient> client = folding_client_.lock();
  return transfer().Stalled(now) || (client != nullptr && client->Stalled(now));
}

void HostBuffers::Finish() {
  NoteEnd();
  if (loan_token_.expired()) SettleNow();
}

void HostBuffers::Fail(const absl::Status& error) {
  NoteEnd();
  Recall();
  SendError(error);
}

bool HostBuffers::Settle(absl::Time now, bool hurry) {
  if (!patience_ends_) patience_ends_ = now + kLoanPatience;
  if (hurry || loan_token_.expired() || now >= *patience_ends_) SettleNow();
  return told();
}

void HostBuffers::SettleNow() {
  if (told()) return;
  Recall();
  SendDone(outcome_ ? &*outcome_ : nullptr, std::move(collected_).Seal());
}

Buffer HostBuffers::Lend(const Place& place, const Layout& layout) {
  std::shared_ptr<const void> token = loan_token_.lock();
  if (token == nullptr) loan_token_ = token = std::make_shared<const char>();
  return place.buffer->Lend(place.offset + layout.regions().front().offset,
                            layout.size(), std::move(token));
}

// Allocated late, so that calls that wait their turn take no memory.
std::byte* HostBuffers::CollectedOutput() {
  if (collected_.data == nullptr) {
    collected_ = Buffer::Allocate(collectives::BytesOf(outcome_->outputs));
  }
  return collected_.data;
}

void HostBuffers::Recall() {
  if (loan_token_.expired()) return;
  for (const Place* place : {&std::as_const(input_place_), &output_place_}) {
    if (place->buffer != nullptr) place->buffer->Recall();
  }
}

}  // namespace muster::server
