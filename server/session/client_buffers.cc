#include "server/session/client_buffers.h"

#include <string>

#include "muster/v1/worker.pb.h"
#include "server/codec/call_codec.h"
#include "server/codec/scratch.h"

namespace muster::server {
namespace {

void EncodeOutcome(const collectives::Outcome& outcome, bool with_outputs,
                   v1::Outcome& message) {
  if (with_outputs) Encode(outcome.outputs, *message.mutable_outputs());
  message.mutable_lengths()->Add(outcome.lengths.begin(),
                                 outcome.lengths.end());
  message.set_verdict(outcome.verdict);
  message.mutable_voters()->Add(outcome.voters.begin(), outcome.voters.end());
  message.set_source(outcome.source);
  for (const bool densified : outcome.densified)
    message.add_densified(densified);
  if (!outcome.inputs.empty()) {
    Encode(collectives::Specs(outcome.inputs.begin(), outcome.inputs.end()),
           *message.mutable_inputs());
  }
  if (outcome.note != nullptr) message.set_note(*outcome.note);
}

}  // namespace

void ClientBuffers::Answer(const collectives::Outcome& outcome,
                           const collectives::Bytes& output) {
  NoteEnd();
  SendDone(&outcome, output);
}

void ClientBuffers::Warn(absl::string_view message) {
  v1::Reply reply;
  reply.mutable_waiting()->set_call(id());
  reply.mutable_waiting()->set_text(std::string(message));
  transfer().Send(reply);
}

void ClientBuffers::SendPlanned(const collectives::Outcome& outcome) {
  Scratch<v1::Reply> reply;
  v1::Planned& planned = *reply->mutable_planned();
  planned.set_call(id());
  EncodeOutcome(outcome, lists_outputs_, *planned.mutable_outcome());
  transfer().Send(*reply);
}

void ClientBuffers::SendDone(const collectives::Outcome* outcome,
                             const collectives::Bytes& output) {
  told_ = true;
  Scratch<v1::Reply> reply;
  v1::Done& done = *reply->mutable_done();
  done.set_call(id());
  if (outcome != nullptr)
    EncodeOutcome(*outcome, lists_outputs_, *done.mutable_outcome());
  transfer().Send(*reply, output);
}

void ClientBuffers::SendError(const absl::Status& error, bool still_running) {
  told_ = true;
  v1::Reply reply;
  reply.mutable_done()->set_call(id());
  reply.mutable_done()->set_still_running(still_running);
  Encode(error, *reply.mutable_done()->mutable_error());
  transfer().Send(reply);
}

}  // namespace muster::server
