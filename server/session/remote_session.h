// A session whose requests and replies are the messages of a gRPC stream.

#pragma once

#include <cstdint>

#include "server/session/session.h"
#include "server/transport/stream.h"

namespace muster::server {

class RemoteSession final : public Session, private Stream::Handler {
 public:
  RemoteSession(EventLoop& loop, Node& node, collectives::Gpus* gpus,
                Stream stream);

  void Tick() override;

 private:
  void Send(const v1::Reply& reply, const collectives::Bytes& data) override;
  int64_t backlog() const override { return stream_ ? stream_.backlog() : 0; }
  void Hangup(const absl::Status& status) override;

  void OnMessage(const collectives::Bytes& message) override;
  void OnEndOfMessages() override { messages_ended_ = loop().now(); }
  void OnClosed(const absl::Status& status) override;

  Stream stream_;
  absl::Time messages_ended_ = absl::InfiniteFuture();
};

}  // namespace muster::server
