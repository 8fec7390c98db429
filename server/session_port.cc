#include "server/session_port.h"

#include <algorithm>
#include <string>
#include <utility>

#include "muster/v1/worker.pb.h"
#include "server/call_codec.h"

namespace muster::server {
namespace {

using collectives::Buffer;
using collectives::Bytes;
using collectives::Layout;
using collectives::Outcome;

constexpr int64_t kMostCollectedBytes = int64_t{1} << 20;
// A loan that lasts longer is on a slow link, or on its way to a frozen peer.
constexpr absl::Duration kLoanPatience = absl::Milliseconds(200);

void EncodeOutcome(const Outcome& outcome, v1::Outcome& message) {
  for (const auto& spec : outcome.outputs) Encode(spec, *message.add_outputs());
  message.mutable_lengths()->Add(outcome.lengths.begin(),
                                 outcome.lengths.end());
  message.set_verdict(outcome.verdict);
  message.set_source(outcome.source);
  for (const bool densified : outcome.densified)
    message.add_densified(densified);
}

}  // namespace

SessionPort::SessionPort(uint64_t id, Courier& courier,
                         std::vector<uint64_t>& ended,
                         std::optional<Bytes> input, Place input_place,
                         Place output_place)
    : id_(id),
      courier_(courier),
      ended_(ended),
      input_(std::move(input)),
      input_place_(std::move(input_place)),
      output_place_(std::move(output_place)) {}

void SessionPort::Answer(const Outcome& outcome, const Bytes& output) {
  ended_.push_back(id_);
  SendDone(&outcome, output);
}

void SessionPort::Begin(const Outcome& outcome) {
  // The client has yet to make the input that the plan needs.
  if (std::count(outcome.densified.begin(), outcome.densified.end(), true) >
      0) {
    input_.reset();
    input_place_ = {};
  }
  if (input_ && output_place_.buffer == nullptr &&
      collectives::BytesOf(outcome.outputs) <= kMostCollectedBytes) {
    outcome_ = outcome;
    return;
  }
  v1::Reply reply;
  reply.mutable_planned()->set_call(id_);
  EncodeOutcome(outcome, *reply.mutable_planned()->mutable_outcome());
  courier_.Send(reply);
}

collectives::Port::Fetched SessionPort::Fetch(const Layout& input) {
  const auto at_hand = [](Bytes bytes) {
    return std::make_shared<const std::optional<Bytes>>(std::move(bytes));
  };
  if (input_) return at_hand(input.Extract(*input_));
  if (input_place_.buffer == nullptr) return courier_.Pull(id_, input);
  if (input.contiguous()) return at_hand(Lend(input_place_, input).Seal());
  Buffer copy = Buffer::Allocate(input.size());
  input.Collect(input_place_.buffer->data() + input_place_.offset, copy.data);
  return at_hand(std::move(copy).Seal());
}

Buffer SessionPort::Reserve(const Layout& output) {
  if (output_place_.buffer != nullptr && output.contiguous()) {
    return Lend(output_place_, output);
  }
  return courier_.Reserve(output.size());
}

void SessionPort::Deliver(const Layout& output, const Bytes& bytes) {
  if (outcome_) return output.Spread(bytes, CollectedOutput());
  if (output_place_.buffer == nullptr) return courier_.Push(id_, output, bytes);
  std::byte* space = output_place_.buffer->data() + output_place_.offset;
  if (!output.contiguous() ||
      bytes.data() != space + output.regions().front().offset) {
    output.Spread(bytes, space);
  }
}

void SessionPort::Finish() {
  ended_.push_back(id_);
  if (lease_.expired()) SettleNow();
}

void SessionPort::Fail(const absl::Status& error) {
  ended_.push_back(id_);
  Recall();
  told_ = true;
  v1::Reply reply;
  reply.mutable_done()->set_call(id_);
  Encode(error, *reply.mutable_done()->mutable_error());
  courier_.Send(reply);
}

void SessionPort::Warn(absl::string_view message) {
  v1::Reply reply;
  reply.mutable_waiting()->set_call(id_);
  reply.mutable_waiting()->set_text(std::string(message));
  courier_.Send(reply);
}

bool SessionPort::Settle(absl::Time now) {
  if (!patience_ends_) patience_ends_ = now + kLoanPatience;
  if (lease_.expired() || now >= *patience_ends_) SettleNow();
  return told_;
}

void SessionPort::SettleNow() {
  if (told_) return;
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

void SessionPort::SendDone(const Outcome* outcome, const Bytes& output) {
  told_ = true;
  v1::Reply reply;
  reply.mutable_done()->set_call(id_);
  if (outcome != nullptr) {
    EncodeOutcome(*outcome, *reply.mutable_done()->mutable_outcome());
  }
  courier_.Send(reply, output);
}

}  // namespace muster::server
