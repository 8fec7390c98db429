// Runs a worker's election against etcd, and its resolver while it has that.
// Only the event loop's thread may call it.

#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "cluster/etcd/etcd_connection.h"
#include "cluster/resolver/election.h"
#include "server/codec/store_codec.h"
#include "server/loop/event_loop.h"
#include "server/peer/mesh.h"
#include "server/peer/resolver_host.h"
#include "server/worker/node.h"

namespace muster::server {

class Elector final : private cluster::Election::Host {
 public:
  // It fills and empties `resolver`. All references must outlive it.
  Elector(EventLoop& loop, std::vector<cluster::EtcdConnection> members,
          Node& node, Mesh& mesh, std::optional<ResolverHost>& resolver);
  ~Elector() override;

  void Tick();
  cluster::Election& election() { return election_; }

 private:
  class PendingCall;

  void Ask(const cluster::StoreRequest& request) override;
  cluster::Resolver& Lead(const cluster::StoreRequest::Views& stored) override;
  void StepDown() override;
  void Follow(int worker) override;

  void OnReply(cluster::StoreRequest::Kind kind,
               const absl::StatusOr<std::string>& bytes);

  EventLoop& loop_;
  Node& node_;
  Mesh& mesh_;
  std::optional<ResolverHost>& resolver_;
  std::vector<cluster::EtcdConnection> members_;
  size_t current_ = 0;   // In those.
  size_t failures_ = 0;  // In a row.
  const StoreCodec codec_;
  cluster::Election election_;
  Contact holder_;
  PendingCall* pending_ = nullptr;
};

}  // namespace muster::server
