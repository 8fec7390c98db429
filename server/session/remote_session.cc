#include "server/session/remote_session.h"

#include <optional>
#include <utility>

#include "proto/shm/local_channel.h"
#include "server/codec/wire_message.h"

namespace muster::server {

RemoteSession::RemoteSession(EventLoop& loop, Node& node,
                             collectives::Gpus* gpus, Stream stream)
    : Session(loop, node, gpus, /*staging=*/nullptr),
      stream_(std::move(stream)) {
  stream_.SetHandler(*this);
}

void RemoteSession::Tick() {
  Session::Tick();
  // gRPC ends the messages of a client that has died just as those of one that
  // has closed its side, and only a moment later says which it was.
  if (loop().now() - messages_ended_ >= kTick / 2) EndOfRequests();
  if (!IsSilent()) return;
  End(absl::UnavailableError(
          "The daemon heard nothing from this replica for its heartbeat "
          "timeout, and gave it up."),
      "froze or was cut off");
}

void RemoteSession::Send(const v1::Reply& reply,
                         const collectives::Bytes& data) {
  if (stream_) stream_.Write(Serialize(reply, data));
}

void RemoteSession::Hangup(const absl::Status& status) {
  // The status would wait behind all that, for a client that may never read.
  constexpr int64_t kMostAwaitedBytes = int64_t{16} << 20;
  if (!status.ok() && backlog() > kMostAwaitedBytes) {
    stream_ = {};
    return;
  }
  // A status travels as metadata, of which clients take only a few kilobytes.
  constexpr size_t kMostBytes = 2048;
  stream_.Finish({status.code(), status.message().substr(0, kMostBytes)});
}

void RemoteSession::OnMessage(const collectives::Bytes& message) {
  v1::Request request;
  std::optional<collectives::Bytes> data =
      Parse(message, proto::kMaxRequestBytes, request);
  if (!data) return Dismiss(MalformedRequest());
  Handle(request, *std::move(data));
}

void RemoteSession::OnClosed(const absl::Status& status) {
  End(status, "died or was disconnected");
}

}  // namespace muster::server
