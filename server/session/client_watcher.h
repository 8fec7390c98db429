// Passes a group's break on to a client that has sent a Watch.
//
// Its Session and its group share it, and the group lets go when the client
// leaves. Only the event loop's thread may call it.

#pragma once

#include <cstdint>
#include <functional>
#include <utility>

#include "collectives/group/watchers.h"
#include "muster/v1/worker.pb.h"
#include "server/codec/call_codec.h"
#include "server/session/segment_transfer.h"

namespace muster::server {

class ClientWatcher final : public collectives::Watcher {
 public:
  ClientWatcher(uint64_t id, SegmentTransfer& transfer,
                std::function<bool()> is_frozen)
      : id_(id), transfer_(transfer), is_frozen_(std::move(is_frozen)) {}

  uint64_t id() const { return id_; }

  void OnBroken(const absl::Status& error, bool left) override {
    v1::Reply reply;
    reply.mutable_broken()->set_watch(id_);
    reply.mutable_broken()->set_left(left);
    Encode(error, *reply.mutable_broken()->mutable_error());
    transfer_.Send(reply);
  }
  void OnAllHeard() override {
    v1::Reply reply;
    reply.mutable_all_heard()->set_watch(id_);
    transfer_.Send(reply);
  }
  bool IsFrozen() const override { return is_frozen_(); }

 private:
  const uint64_t id_;
  SegmentTransfer& transfer_;
  const std::function<bool()> is_frozen_;
};

}  // namespace muster::server
