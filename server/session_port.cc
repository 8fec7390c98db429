#include "server/session_port.h"

#include <algorithm>
#include <string>
#include <utility>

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

SessionPort::SessionPort(uint64_t id, Courier& courier,
                         std::vector<uint64_t>& ended,
                         std::optional<Bytes> input, Place input_place,
                         Place output_place)
    : ClientPort(id, courier, ended),
      input_(std::move(input)),
      input_place_(std::move(input_place)),
      output_place_(std::move(output_place)) {}

void SessionPort::Begin(const Outcome& outcome) {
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

collectives::Port::Fetched SessionPort::Fetch(const Layout& input) {
  const auto at_hand = [](Bytes bytes) {
    return std::make_shared<const std::optional<Bytes>>(std::move(bytes));
  };
  if (input_) return at_hand(input.Extract(*input_));
  if (input_place_.buffer == nullptr) return courier().Pull(id(), input);
  if (input.contiguous()) return at_hand(Lend(input_place_, input).Seal());
  Buffer copy = Buffer::Allocate(input.size());
  input.Collect(input_place_.data(), copy.data);
  return at_hand(std::move(copy).Seal());
}

Buffer SessionPort::Reserve(const Layout& output) {
  if (output_place_.buffer != nullptr && output.contiguous()) {
    return Lend(output_place_, output);
  }
  return courier().Reserve(output.size());
}

std::optional<Buffer> SessionPort::Reclaim(const Bytes& fetched) {
  if (output_place_.buffer != nullptr) return std::nullopt;
  return courier().Reclaim(fetched);
}

void SessionPort::Deliver(const Layout& output, const Bytes& bytes) {
  if (outcome_) return output.Spread(bytes, CollectedOutput());
  if (output_place_.buffer == nullptr)
    return courier().Push(id(), output, bytes);
  output.Spread(bytes, output_place_.data());
}

collectives::Port::Mapped SessionPort::mapped() const {
  const Bytes::Piece shared(input_place_.data(), input_place_.size);
  return {input_ ? Bytes::Piece(input_->data(), input_->size()) : shared,
          output_place_.data()};
}

void SessionPort::Finish() {
  NoteEnd();
  if (lease_.expired()) SettleNow();
}

void SessionPort::Fail(const absl::Status& error) {
  NoteEnd();
  Recall();
  SendError(error);
}

bool SessionPort::Settle(absl::Time now, bool hurry) {
  if (!patience_ends_) patience_ends_ = now + kLoanPatience;
  if (hurry || lease_.expired() || now >= *patience_ends_) SettleNow();
  return told();
}

void SessionPort::SettleNow() {
  if (told()) return;
  Recall();
  SendDone(outcome_ ? &*outcome_ : nullptr, std::move(collected_).Seal());
}

Buffer SessionPort::Lend(const Place& place, const Layout& layout) {
  std::shared_ptr<const void> lease = lease_.lock();
  if (lease == nullptr) lease_ = lease = std::make_shared<const char>();
  return place.buffer->Lend(place.offset + layout.regions().front().offset,
                            layout.size(), std::move(lease));
}

// Allocated late, so that calls that wait their turn take no memory.
std::byte* SessionPort::CollectedOutput() {
  if (collected_.data == nullptr) {
    collected_ = Buffer::Allocate(collectives::BytesOf(outcome_->outputs));
  }
  return collected_.data;
}

void SessionPort::Recall() {
  if (lease_.expired()) return;
  for (const Place* place : {&std::as_const(input_place_), &output_place_}) {
    if (place->buffer != nullptr) place->buffer->Recall();
  }
}

}  // namespace muster::server
