// A session whose requests and replies pass through memory shared with a client
// on this host. proto/shm/local_channel.h is the contract.

#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "proto/shm/local_channel.h"
#include "proto/shm/ring.h"
#include "proto/shm/unique_fd.h"
#include "server/session/session.h"

namespace muster::server {

class LocalSession final : public Session {
 public:
  // `channel` maps all of proto::kChannelBytes.
  LocalSession(EventLoop& loop, Node& node, collectives::Gpus* gpus,
               proto::UniqueFd socket,
               std::shared_ptr<const proto::Mapping> channel);

  bool Poll() override;
  void Flush() override;
  bool PrepareToSleep() override;
  void WakeUp() override { channel_.daemon_asleep.store(0); }
  std::optional<int> waiting_core() const override {
    return in_call() ? std::optional(channel_.client_core.load())
                     : std::nullopt;
  }
  void Invite() override { channel_.invited = 1; }
  bool may_be_asleep() const override { return channel_.client_asleep != 0; }

 private:
  void Send(const v1::Reply& reply, const collectives::Bytes& data) override;
  int64_t backlog() const override {
    return static_cast<int64_t>(replies_.backlog());
  }
  void Hangup(const absl::Status& status) override;
  int local_pid() const override { return proto::PidOfPeer(socket_.get()); }
  std::optional<int> local_socket() const override { return socket_.get(); }

  bool ReadRequests(size_t most);
  void ReadNotes();

  proto::UniqueFd socket_;
  const std::shared_ptr<const proto::Mapping> mapping_;
  proto::Channel& channel_;
  proto::RingReader requests_;
  proto::RingWriter replies_;
  bool notes_unread_ = true;

  // Kept from one message to the next for their capacity.
  proto::Record record_;
  std::string reply_;
};

}  // namespace muster::server
