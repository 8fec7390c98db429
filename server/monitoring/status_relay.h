// Asks the cluster's other daemons for their status, on behalf of a caller who
// may have neither their credentials nor a route to them.
//
// Only the event loop's thread may call it.

#pragma once

#include <functional>
#include <list>
#include <vector>

#include "absl/status/statusor.h"
#include "cluster/security/credentials.h"
#include "cluster/spec/spec.h"
#include "muster/v1/status.pb.h"
#include "server/loop/event_loop.h"

namespace muster::server {

class StatusRelay {
 public:
  using Reply = std::function<void(absl::StatusOr<v1::WorkerStatus>)>;

  // Where a worker or the resolver may be, best first.
  using Locate = std::function<std::vector<cluster::Address>(int daemon)>;

  // All three references must outlive it.
  StatusRelay(EventLoop& loop, const cluster::ClusterSpec& spec, Locate locate,
              const cluster::Credentials& credentials);
  ~StatusRelay();

  // Replies with what the daemons in `request.relay_to` say, once all have or
  // their time is up. No reply comes after the relay is destroyed.
  void Ask(const v1::StatusRequest& request, Reply reply);
  void Tick();

 private:
  class Query;
  struct PendingRequest;

  EventLoop& loop_;
  const cluster::ClusterSpec& spec_;
  const Locate locate_;
  const cluster::Credentials& credentials_;
  std::list<PendingRequest> pending_;
};

}  // namespace muster::server
