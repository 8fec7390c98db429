#include "server/session/local_session.h"

#include <cerrno>
#include <span>
#include <tuple>
#include <utility>

#include "server/codec/call_codec.h"
#include "server/codec/scratch.h"
#include "server/session/staging.h"

namespace muster::server {
namespace {

// How much one client may have of one turn of the event loop.
constexpr size_t kMostPerTurn = 64;

}  // namespace

LocalSession::LocalSession(EventLoop& loop, Node& node, collectives::Gpus* gpus,
                           proto::UniqueFd socket,
                           std::shared_ptr<const proto::Mapping> channel)
    : Session(loop, node, gpus, std::make_shared<Staging>(channel),
              &reinterpret_cast<proto::Channel*>(channel->data())->abandoned),
      socket_(std::move(socket)),
      mapping_(std::move(channel)),
      channel_(*reinterpret_cast<proto::Channel*>(mapping_->data())),
      requests_(channel_.requests),
      replies_(channel_.replies) {
  loop.Watch(socket_.get(), [this] { notes_unread_ = true; });
}

bool LocalSession::Poll() {
  const bool progressed = ReadRequests(kMostPerTurn);
  if (notes_unread_) ReadNotes();
  return Session::Poll() || progressed;
}

bool LocalSession::ReadRequests(size_t most) {
  if (ended() || !requests_.CanRead()) return false;
  bool lively = false;
  for (size_t count = 0; count < most && !ended(); ++count) {
    const proto::RingReader::Result result = requests_.Read(record_);
    if (result == proto::RingReader::Result::kEmpty) break;
    Scratch<v1::Request> request;
    if (result == proto::RingReader::Result::kCorrupt ||
        record_.message.size() > proto::kMaxRequestBytes ||
        !request->ParseFromString(record_.message)) {
      Dismiss(MalformedRequest());
      break;
    }
    lively |= !request->has_pulse();
    Handle(*request, record_.data.empty()
                         ? collectives::Bytes()
                         : collectives::Bytes::Adopt(std::move(record_.data)));
  }
  if (requests_.writer_blocked()) {
    proto::LowerAndWake(channel_.client_asleep, socket_.get());
    return true;
  }
  return lively;
}

void LocalSession::ReadNotes() {
  for (size_t count = 0; count < kMostPerTurn && !ended(); ++count) {
    auto note = proto::ReceiveNote(socket_.get());
    if (!note && errno == EAGAIN) {
      notes_unread_ = false;
      return;
    }
    if (!note) {
      // What it wrote before it went still counts. A request takes ten bytes.
      ReadRequests(proto::kRingBytes / 10);
      End(absl::CancelledError("The socket has closed."), "died");
    } else if (note->first.kind == proto::Note::Kind::kShare) {
      Share(note->first.value, std::move(note->second));
    } else if (note->first.kind != proto::Note::Kind::kWake) {
      Dismiss(MalformedRequest());
    }
  }
}

void LocalSession::Send(const v1::Reply& reply,
                        const collectives::Bytes& data) {
  std::ignore = reply.SerializeToString(&reply_);
  const collectives::Bytes flat = data.Flatten();
  replies_.Write(std::as_bytes(std::span(reply_)),
                 {flat.data(), static_cast<size_t>(flat.size())});
}

void LocalSession::Flush() {
  if (replies_.Flush())
    proto::LowerAndWake(channel_.client_asleep, socket_.get());
}

bool LocalSession::PrepareToSleep() {
  channel_.daemon_asleep.store(1);
  return ended() ||
         !(notes_unread_ || requests_.CanRead() || replies_.CanFlush());
}

void LocalSession::Hangup(const absl::Status& status) {
  v1::Reply reply;
  Encode(status, *reply.mutable_dismissed()->mutable_error());
  Send(reply, {});
  Flush();
  loop().Unwatch(socket_.get());
  socket_ = {};
}

}  // namespace muster::server
