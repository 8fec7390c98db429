#include "server/mesh.h"

#include <optional>
#include <utility>
#include <variant>

#include "server/frame_codec.h"
#include "server/log.h"
#include "server/methods.h"
#include "server/resolver_codec.h"

namespace muster::server {

struct Mesh::Peer {
  Peer(Mesh& mesh, int worker)
      : data(mesh.loop_, mesh.self().spec,
             {mesh.self().index, worker, mesh.self().incarnation, false},
             mesh.PeerEvents(worker, false)),
        control(mesh.loop_, mesh.self().spec,
                {mesh.self().index, worker, mesh.self().incarnation, true},
                mesh.PeerEvents(worker, true)) {}

  Link& link(bool is_control) { return is_control ? control : data; }

  Link data;
  Link control;
  int64_t epoch = 0;  // Of the last frame sent.
};

Mesh::Mesh(EventLoop& loop, Identity identity, const cluster::Address& resolver,
           const cluster::Credentials& credentials)
    : loop_(loop),
      worker_(std::move(identity), *this),
      peers_(self().spec.workers.size()),
      resolver_(loop, self().spec,
                {self().index, kResolverIndex, self().incarnation},
                ResolverEvents()),
      doorstep_(self().spec, self().index,
                [this](const Greeting& greeting, Stream& stream) {
                  return Admit(greeting, stream);
                }) {
  resolver_.Dial(resolver, kRegisterMethod, credentials);
  for (int worker = 0; std::cmp_less(worker, peers_.size()); ++worker) {
    if (worker == self().index) continue;
    peers_[worker] = std::make_unique<Peer>(*this, worker);
    if (worker > self().index) continue;
    for (const bool control : {false, true}) {
      peers_[worker]->link(control).Dial(self().spec.workers[worker].address,
                                         kLinkMethod, credentials);
    }
  }
}

Mesh::~Mesh() = default;

void Mesh::Tick() {
  worker_.Tick(loop_.now());
  resolver_.Tick();
  for (const std::unique_ptr<Peer>& peer : peers_) {
    if (peer == nullptr) continue;
    peer->data.Tick();
    peer->control.Tick();
  }
}

Link::Events Mesh::PeerEvents(int worker, bool control) {
  return {.up =
              [this, worker] {
                const Peer& peer = *peers_[worker];
                if (!peer.data.up() || !peer.control.up()) return;
                if (peer.data.incarnation() != peer.control.incarnation()) {
                  return Lose(worker);
                }
                worker_.OnLinksUp(worker, peer.data.incarnation());
              },
          .message =
              [this, worker, control](const collectives::Bytes& message) {
                std::optional<collectives::Frame> frame = DecodeFrame(message);
                if (!frame) return false;
                worker_.OnFrame(worker,
                                peers_[worker]->link(control).incarnation(),
                                *std::move(frame), loop_.now());
                return true;
              },
          .down =
              [this, worker](absl::string_view refusal) {
                if (refusal.empty()) Lose(worker);
              }};
}

Link::Events Mesh::ResolverEvents() {
  return {.up = [this] { worker_.OnResolverUp(); },
          .message =
              [this](const collectives::Bytes& message) {
                std::optional<Announcement> news =
                    DecodeAnnouncement(message, self().spec);
                if (!news) return false;
                if (auto* standing = std::get_if<cluster::Standing>(&*news)) {
                  worker_.OnStanding(std::move(*standing), loop_.now());
                } else {
                  worker_.OnView(std::get<0>(*std::move(news)), loop_.now());
                }
                return true;
              },
          .down =
              [this](absl::string_view refusal) {
                worker_.OnResolverDown(refusal);
              }};
}

absl::Status Mesh::Admit(const Greeting& greeting, Stream& stream) {
  if (greeting.from <= self().index) {
    return absl::FailedPreconditionError(
        "Only workers later in the cluster file may dial this one.");
  }
  Peer& peer = *peers_[greeting.from];
  for (const Link* link : {&peer.data, &peer.control}) {
    if (link->up() && link->incarnation() > greeting.incarnation) {
      return RefuseOldIncarnation(self().spec, greeting.from);
    }
  }
  // The other side has seen the old link close, or has restarted.
  Link& link = peer.link(greeting.control);
  if (link.up()) Lose(greeting.from);
  link.Adopt(std::move(stream), greeting.incarnation);
  return absl::OkStatus();
}

void Mesh::Lose(int worker) {
  ResetLinks(worker);
  worker_.OnLinksDown(worker, loop_.now());
}

void Mesh::Send(int worker, collectives::Frame frame) {
  Peer& peer = *peers_[worker];
  if (std::exchange(peer.epoch, frame.epoch) != frame.epoch) {
    peer.data.DropWaiting();
    peer.control.DropWaiting();
  }
  Envelope envelope = EncodeFrame(frame);
  ++frames_sent_;
  tensor_bytes_sent_ += envelope.data.size();
  peer.link(frame.urgent()).Send(std::move(envelope));
}

void Mesh::Log(absl::string_view message) { LogInfo(message); }

void Mesh::ResetLinks(int worker) {
  peers_[worker]->data.Reset();
  peers_[worker]->control.Reset();
}

void Mesh::SendReport(const cluster::Report& report) {
  resolver_.Send(EncodeReport(report));
}

}  // namespace muster::server
