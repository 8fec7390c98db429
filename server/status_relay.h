// Asks the cluster's other daemons for their status, on behalf of a caller who
// may have neither their credentials nor a route to them.
//
// Only the event loop's thread may call it.

#ifndef MUSTER_SERVER_STATUS_RELAY_H_
#define MUSTER_SERVER_STATUS_RELAY_H_

#include <functional>
#include <list>

#include "absl/status/statusor.h"
#include "cluster/credentials.h"
#include "muster/v1/status.pb.h"
#include "server/event_loop.h"
#include "server/mesh.h"

namespace muster::server {

class StatusRelay {
 public:
  using Reply = std::function<void(absl::StatusOr<v1::WorkerStatus>)>;

  // All three must outlive it.
  StatusRelay(EventLoop& loop, const Mesh& mesh,
              const cluster::Credentials& credentials);
  ~StatusRelay();

  // Replies with what the daemons in `request.relay_to` say, once all have or
  // their time is up. No reply comes after the relay is destroyed.
  void Ask(const v1::StatusRequest& request, Reply reply);
  void Tick();

 private:
  class Question;
  struct PendingRequest;

  EventLoop& loop_;
  const Mesh& mesh_;
  const cluster::Credentials& credentials_;
  std::list<PendingRequest> pending_;
};

}  // namespace muster::server

#endif  // MUSTER_SERVER_STATUS_RELAY_H_
