#include "server/codec/frame_codec.h"

#include <memory>
#include <utility>
#include <variant>

#include "cluster/spec/devices.h"
#include "collectives/agreement/first_cause.h"
#include "collectives/base/limits.h"
#include "collectives/base/text.h"
#include "muster/v1/peer.pb.h"
#include "server/codec/call_codec.h"
#include "server/codec/scratch.h"

namespace muster::server {
namespace {

namespace c = collectives;

template <typename Message>
void EncodeInstance(const c::Instance& instance, Message& message) {
  message.set_number(instance.number);
  if (instance.key) message.set_key(*instance.key);
}

template <typename Message>
c::Instance DecodeInstance(const Message& message) {
  c::Instance instance{.number = message.number()};
  if (message.has_key()) instance.key = message.key();
  return instance;
}

template <typename Message>
absl::Status DecodeError(const Message& message) {
  return message.has_error() ? Decode(message.error()) : absl::OkStatus();
}

template <typename Message>
absl::Status DecodeCause(const Message& message) {
  return message.has_cause() ? Decode(message.cause()) : absl::OkStatus();
}

template <typename Message>
void EncodeCause(const absl::Status& cause, Message& message) {
  if (!cause.ok()) Encode(cause, *message.mutable_cause());
}

using ReportedReplica = v1::Frame::StallReport::Replica;
using ReportedWait = v1::Frame::StallReport::Wait;

void EncodeReplica(const c::StallReport::Replica& replica,
                   ReportedReplica& message) {
  message.set_rank(ToInt(replica.rank));
  message.set_absent(replica.absent);
  message.set_call(replica.call);
  message.set_stall(replica.stall);
  message.set_stalled_in(replica.stalled_in);
  for (const c::StallReport::Wait& wait : replica.waits) {
    ReportedWait& added = *message.add_waits();
    added.set_group_key(wait.group_key);
    EncodeInstance(wait.instance, added);
    added.set_text(wait.text);
    added.set_kind(static_cast<ReportedWait::For>(wait.kind));
    added.mutable_ranks()->Add(wait.ranks.begin(), wait.ranks.end());
    added.set_awaited(wait.awaited);
    added.set_age_micros(absl::ToInt64Microseconds(wait.age));
  }
  if (!replica.told.ok()) Encode(replica.told, *message.mutable_told());
  for (const std::string& call : replica.recent) message.add_recent(call);
  message.set_idle_micros(absl::ToInt64Microseconds(replica.idle));
  message.set_stopped(replica.stopped);
  for (const std::string& line : replica.place) message.add_place(line);
}

c::StallReport::Replica DecodeReplica(const ReportedReplica& message) {
  using For = c::StallReport::Wait::For;
  c::StallReport::Replica replica{
      .rank = c::WorldRank{message.rank()},
      .absent = message.absent(),
      .call = message.call(),
      .stall = message.stall(),
      .stalled_in = message.stalled_in(),
      .told = message.has_told() ? Decode(message.told()) : absl::OkStatus(),
      .recent = {message.recent().begin(), message.recent().end()},
      .idle = absl::Microseconds(message.idle_micros()),
      .stopped = message.stopped(),
      .place = {message.place().begin(), message.place().end()}};
  for (const ReportedWait& wait : message.waits()) {
    replica.waits.push_back({wait.group_key(),
                             DecodeInstance(wait),
                             wait.text(),
                             ReportedWait::For_IsValid(wait.kind())
                                 ? static_cast<For>(wait.kind())
                                 : For::kTransfer,
                             {wait.ranks().begin(), wait.ranks().end()},
                             wait.awaited(),
                             absl::Microseconds(wait.age_micros())});
  }
  return replica;
}

// Returns the inputs of all its calls.
c::Bytes EncodeRelay(const c::Relay& relay, v1::Frame::Relay& message) {
  std::string inputs;
  for (const c::JoinedRows& rows : relay.calls) {
    v1::Frame::Relay::JoinedRows& out = *message.add_calls();
    EncodeInstance(rows.instance, out);
    for (const auto& kind : rows.kinds) Encode(*kind, *out.add_kinds());
    for (const c::JoinedRows::Run& run : rows.runs) {
      out.add_runs(run.kind);
      out.add_runs(run.replicas);
    }
    out.set_latest(rows.latest);
    if (!rows.inputs) continue;
    out.set_input_bytes(rows.inputs->size());
    if (relay.calls.size() == 1) return *rows.inputs;
    for (const c::Bytes::Piece piece : rows.inputs->pieces())
      inputs.append(reinterpret_cast<const char*>(piece.data()), piece.size());
  }
  return c::Bytes::Adopt(std::move(inputs));
}

std::optional<c::Frame::Body> DecodeRelay(const v1::Frame::Relay& message,
                                          const c::Bytes& data) {
  c::Relay relay;
  int64_t offset = 0;
  for (const v1::Frame::Relay::JoinedRows& in : message.calls()) {
    if (in.runs().empty() || in.runs_size() % 2 != 0 || in.latest() < 0 ||
        in.input_bytes() < 0 || in.input_bytes() > data.size() - offset)
      return std::nullopt;
    c::JoinedRows& rows = relay.calls.emplace_back(
        c::JoinedRows{.instance = DecodeInstance(in), .latest = in.latest()});
    for (const v1::Descriptor& kind : in.kinds())
      rows.kinds.push_back(std::make_shared<const c::Descriptor>(Decode(kind)));
    for (int i = 0; i < in.runs_size(); i += 2) {
      if (in.runs(i) < 0 || in.runs(i) >= in.kinds_size() ||
          in.runs(i + 1) <= 0)
        return std::nullopt;
      rows.runs.push_back({in.runs(i), in.runs(i + 1)});
    }
    if (in.has_input_bytes())
      rows.inputs = data.Slice(offset, in.input_bytes());
    offset += in.input_bytes();
  }
  return relay;
}

// Fills in `message`, and keeps what goes into its data field.
struct BodyEncoder {
  void operator()(const c::Heartbeat& heartbeat) {
    v1::Frame::Heartbeat& out = *message.mutable_heartbeat();
    out.set_on_data_link(heartbeat.on_data_link);
    out.set_other_link_stalled(heartbeat.other_link_stalled);
    out.set_changes_over(heartbeat.changes_over);
  }
  void operator()(const c::Row& row) {
    v1::Frame::Row& out = *message.mutable_row();
    EncodeInstance(row.instance, out);
    v1::Frame::Row::Run* run = nullptr;
    for (size_t i = 0; i < row.descriptors.size(); ++i) {
      if (i == 0 || row.descriptors[i] != row.descriptors[i - 1]) {
        run = out.add_runs();
        Encode(*row.descriptors[i], *run->mutable_call());
      }
      run->set_replicas(run->replicas() + 1);
    }
    out.set_has_inputs(row.inputs.has_value());
    out.set_credit(row.credit);
    out.set_latest(row.latest);
    if (row.inputs) data = *row.inputs;
  }
  void operator()(const c::Relay& relay) {
    data = EncodeRelay(relay, *message.mutable_relay());
  }
  void operator()(const c::Segment& segment) {
    v1::Frame::Segment& out = *message.mutable_segment();
    out.set_pipeline(segment.pipeline);
    out.set_stripe(segment.stripe);
    out.set_block(segment.block);
    out.set_form(static_cast<v1::Frame::Segment::Form>(segment.form));
    out.set_credit(segment.credit);
    data = segment.bytes;
  }
  void operator()(const c::Credit& credit) {
    message.mutable_credit()->set_pipeline(credit.pipeline);
    message.mutable_credit()->set_limit(credit.limit);
  }
  void operator()(const c::NextKeyed& next_keyed) {
    message.mutable_next_keyed()->set_key(next_keyed.key);
  }
  void operator()(const c::SendRequest& send_request) {
    v1::Frame::SendRequest& out = *message.mutable_send_request();
    out.set_id(send_request.id);
    out.set_rank(send_request.rank);
    Encode(*send_request.descriptor, *out.mutable_call());
    out.set_has_input(send_request.input.has_value());
    if (send_request.input) data = *send_request.input;
  }
  void operator()(const c::SendAck& send_ack) {
    v1::Frame::SendAck& out = *message.mutable_send_ack();
    out.set_id(send_ack.id);
    out.set_engine(static_cast<v1::Engine>(send_ack.engine));
    if (!send_ack.error.ok()) Encode(send_ack.error, *out.mutable_error());
  }
  void operator()(const c::NcclId& nccl) {
    message.mutable_nccl_id()->set_id(nccl.id);
  }
  void operator()(const c::NcclVote& vote) {
    v1::Frame::NcclVote& out = *message.mutable_nccl_vote();
    EncodeInstance(vote.call.instance, out);
    if (vote.call.sender) out.set_sender(*vote.call.sender);
    out.set_stamp(vote.stamp);
  }
  void operator()(const c::Departure& departure) {
    v1::Frame::Departure& out = *message.mutable_departure();
    out.set_rank(departure.rank);
    out.set_event(departure.event);
    out.set_orderly(departure.orderly);
    if (!departure.error.ok()) Encode(departure.error, *out.mutable_error());
    out.set_broken(departure.broken);
    out.set_relayed(departure.relayed);
    EncodeCause(departure.cause, out);
    EncodeCause(c::CarriedBy(departure.error), message);
  }
  void operator()(const c::Goodbye& /*goodbye*/) { message.mutable_goodbye(); }
  void operator()(const c::Break& broke) {
    Encode(broke.error, *message.mutable_broken());
    EncodeCause(c::CarriedBy(broke.error), message);
  }
  void operator()(const c::Heard& /*heard*/) { message.mutable_heard(); }
  void operator()(const c::Refusal& refusal) {
    Encode(refusal.error, *message.mutable_refusal()->mutable_error());
    message.mutable_refusal()->set_parent_calls(refusal.parent_calls);
  }
  void operator()(const c::StallQuery& stall_query) {
    message.mutable_stall_query()->set_id(stall_query.id);
    message.mutable_stall_query()->set_relayed(stall_query.relayed);
    EncodeInstance(stall_query.instance, *message.mutable_stall_query());
  }
  void operator()(const c::StallReport& stall_report) {
    v1::Frame::StallReport& out = *message.mutable_stall_report();
    out.set_id(stall_report.id);
    out.set_no_such_group(stall_report.no_such_group);
    out.mutable_relayed()->insert(stall_report.relayed.begin(),
                                  stall_report.relayed.end());
    for (const c::StallReport::Replica& replica : stall_report.replicas)
      EncodeReplica(replica, *out.add_replicas());
  }

  v1::Frame& message;
  c::Bytes data;
};

std::optional<c::Frame::Body> DecodeRow(const v1::Frame::Row& message,
                                        c::Bytes data) {
  c::Row row{.instance = DecodeInstance(message),
             .credit = message.credit(),
             .latest = message.latest()};
  for (const v1::Frame::Row::Run& run : message.runs()) {
    if (run.replicas() <= 0 ||
        std::cmp_greater(row.descriptors.size() + run.replicas(),
                         cluster::kMaxDevicesPerWorker)) {
      return std::nullopt;
    }
    row.descriptors.insert(
        row.descriptors.end(), run.replicas(),
        std::make_shared<const c::Descriptor>(Decode(run.call())));
  }
  if (row.latest < 0 || row.latest >= std::ssize(row.descriptors))
    return std::nullopt;
  if (message.has_inputs()) row.inputs = std::move(data);
  return row;
}

std::optional<c::Frame::Body> DecodeBody(const v1::Frame& message,
                                         c::Bytes data) {
  switch (message.body_case()) {
    case v1::Frame::kHeartbeat:
      return c::Heartbeat{message.heartbeat().on_data_link(),
                          message.heartbeat().other_link_stalled(),
                          message.heartbeat().changes_over()};
    case v1::Frame::kRow:
      return DecodeRow(message.row(), std::move(data));
    case v1::Frame::kRelay:
      return DecodeRelay(message.relay(), data);
    case v1::Frame::kSegment: {
      const v1::Frame::Segment& in = message.segment();
      if (!v1::Frame::Segment::Form_IsValid(in.form())) break;
      return c::Segment{
          in.pipeline(),   in.stripe(),
          in.block(),      static_cast<c::Segment::Form>(in.form()),
          std::move(data), in.credit()};
    }
    case v1::Frame::kCredit:
      return c::Credit{message.credit().pipeline(), message.credit().limit()};
    case v1::Frame::kNextKeyed:
      return c::NextKeyed{message.next_keyed().key()};
    case v1::Frame::kSendRequest: {
      const v1::Frame::SendRequest& in = message.send_request();
      return c::SendRequest{
          in.id(), in.rank(),
          std::make_shared<const c::Descriptor>(Decode(in.call())),
          in.has_input() ? std::optional(std::move(data)) : std::nullopt};
    }
    case v1::Frame::kSendAck: {
      const v1::Frame::SendAck& in = message.send_ack();
      if (!v1::Engine_IsValid(in.engine())) break;
      return c::SendAck{in.id(), DecodeError(in),
                        static_cast<c::EngineKind>(in.engine())};
    }
    case v1::Frame::kNcclId:
      return c::NcclId{message.nccl_id().id()};
    case v1::Frame::kNcclVote: {
      const v1::Frame::NcclVote& in = message.nccl_vote();
      return c::NcclVote{
          {DecodeInstance(in),
           in.has_sender() ? std::optional(in.sender()) : std::nullopt},
          in.stamp()};
    }
    case v1::Frame::kDeparture: {
      const v1::Frame::Departure& in = message.departure();
      return c::Departure{
          in.rank(),    c::Printable(in.event(), c::kMaxReasonBytes),
          in.orderly(), c::Carrying(DecodeError(in), DecodeCause(message)),
          in.broken(),  DecodeCause(in),
          in.relayed()};
    }
    case v1::Frame::kGoodbye:
      return c::Goodbye{};
    case v1::Frame::kBroken:
      return c::Break{
          c::Carrying(Decode(message.broken()), DecodeCause(message))};
    case v1::Frame::kHeard:
      return c::Heard{};
    case v1::Frame::kRefusal:
      return c::Refusal{Decode(message.refusal().error()),
                        message.refusal().parent_calls()};
    case v1::Frame::kStallQuery:
      return c::StallQuery{message.stall_query().id(),
                           DecodeInstance(message.stall_query()),
                           message.stall_query().relayed()};
    case v1::Frame::kStallReport: {
      c::StallReport stall_report{
          .id = message.stall_report().id(),
          .no_such_group = message.stall_report().no_such_group(),
          .relayed = {message.stall_report().relayed().begin(),
                      message.stall_report().relayed().end()}};
      for (const auto& replica : message.stall_report().replicas())
        stall_report.replicas.push_back(DecodeReplica(replica));
      return stall_report;
    }
    case v1::Frame::kHello:
    case v1::Frame::BODY_NOT_SET:
      break;
  }
  return std::nullopt;
}

}  // namespace

WireMessage EncodeFrame(const c::Frame& frame) {
  Scratch<v1::Frame> message;
  message->set_group_key(frame.group_key);
  message->set_epoch(frame.epoch);
  message->set_job(frame.job);
  message->set_run(frame.run);
  message->set_is_diverted(frame.is_diverted);
  BodyEncoder encoder{*message};
  std::visit(encoder, frame.body);
  return Serialize(*message, std::move(encoder.data));
}

std::optional<c::Frame> DecodeFrame(const c::Bytes& wire) {
  Scratch<v1::Frame> message;
  std::optional<c::Bytes> data = Parse(wire, wire.size(), *message);
  if (!data) return std::nullopt;
  std::optional<c::Frame::Body> body = DecodeBody(*message, *std::move(data));
  if (!body) return std::nullopt;
  return c::Frame{message->group_key(), message->epoch(),
                  *std::move(body),     message->job(),
                  message->run(),       message->is_diverted()};
}

}  // namespace muster::server
