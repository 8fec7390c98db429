// The resolver, and its links to the workers. Only the event loop's thread may
// call it.

#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "cluster/resolver/resolver.h"
#include "cluster/spec/spec.h"
#include "server/codec/contacts.h"
#include "server/loop/event_loop.h"
#include "server/peer/link.h"
#include "server/transport/stream.h"

namespace muster::server {

class ResolverHost final : private cluster::Resolver::Outbox {
 public:
  // `spec` must outlive it.
  ResolverHost(EventLoop& loop, const cluster::ClusterSpec& spec,
               uint64_t incarnation);

  // Takes a stream of the Resolver service.
  void Accept(Stream stream) { acceptor_.Add(std::move(stream)); }
  void Tick();

  cluster::Resolver& resolver() { return resolver_; }

 private:
  void Announce(int worker, cluster::Announcement news) override;
  void Disconnect(int worker) override { links_[worker].Reset(); }

  Link::Events EventsOf(int worker);
  absl::Status Admit(const Hello& hello, Stream& stream);
  bool OnContact(int worker, const collectives::Bytes& message);
  void SendContacts(int worker);

  EventLoop& loop_;
  const cluster::ClusterSpec& spec_;
  cluster::Resolver resolver_;
  ContactBook contacts_;
  std::deque<Link> links_;  // By worker.
  LinkAcceptor acceptor_;
};

}  // namespace muster::server
