// A worker's links to the other workers and to the resolver.
//
// Each pair of workers has a data link and a control link, on connections of
// their own so that heartbeats and aborts never wait behind tensors. They stand
// or fall together, though a large cluster's data links wait for a use. Only
// the event loop's thread may call it.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "cluster/spec/address.h"
#include "server/codec/contacts.h"
#include "server/loop/event_loop.h"
#include "server/peer/link.h"
#include "server/transport/stream.h"
#include "server/worker/network.h"
#include "server/worker/node.h"

namespace muster::server {

class Mesh final : public Network {
 public:
  // How this worker reaches the others, and they reach it.
  struct Routes {
    // Its own address, if the resolver is to be elected.
    cluster::Address resolver;
    // If the workers have enrolled: what this host calls the first one's, which
    // others may call by another name, or reach on another network.
    std::string first_host;
    // If it has addresses, no worker is dialled before its own is known.
    Contact contact;
  };

  // `self` and `credentials` must outlive it.
  Mesh(EventLoop& loop, const Identity& self, Routes routes,
       const cluster::Credentials& credentials);
  ~Mesh() override;

  // Begins to dial, and from then on tells `owner` all that happens on the
  // links. It comes before any other call.
  void Start(Node& owner);
  // Dials the resolver in the worker of that contact, in place of any other.
  void Follow(const Contact& holder);
  // Takes a stream of the Peer service.
  void Accept(Stream stream) { acceptor_.Add(std::move(stream)); }
  void Tick();

  // Where a worker or the resolver may be, best first.
  std::vector<cluster::Address> CandidatesOf(int daemon) const;

  const Contact& contact() const { return routes_.contact; }
  const Traffic& traffic() const { return traffic_; }

 private:
  struct Peer;

  void Send(collectives::WorkerId worker, collectives::Frame frame) override;
  void Log(absl::string_view message) override;
  void ResetLinks(int worker) override;
  void DialData(int worker) override;
  void DropWaiting(int worker, uint64_t job) override;
  void SendReport(const cluster::Report& report) override;
  void ResetResolverLink() override { resolver_.Reset(); }

  Link::Events PeerEvents(int worker, bool control);
  Link::Events ResolverEvents();
  absl::Status Admit(const Hello& hello, Stream& stream);
  void Lose(int worker);
  void Dial(int worker);
  bool OnContacts(const collectives::Bytes& message);
  void OnAnnouncement(const cluster::Announcement& news);
  void NoteSlowData();

  EventLoop& loop_;
  const Identity& self_;
  const Routes routes_;
  const cluster::Credentials& credentials_;
  Node* node_ = nullptr;
  std::vector<std::shared_ptr<Peer>> peers_;  // Null for this worker.
  Link resolver_;
  LinkAcceptor acceptor_;
  absl::Time next_sample_ = absl::InfinitePast();
  Traffic traffic_;
};

}  // namespace muster::server
