#include "server/peer/mesh.h"

#include <functional>
#include <optional>
#include <utility>
#include <variant>

#include "server/codec/frame_codec.h"
#include "server/codec/methods.h"
#include "server/codec/resolver_codec.h"
#include "server/loop/log.h"

namespace muster::server {

struct Mesh::Peer {
  Peer(Mesh& mesh, int worker)
      : data(mesh.loop_, mesh.self_.spec,
             {mesh.self_.index, worker, mesh.self_.incarnation, false},
             mesh.PeerEvents(worker, false)),
        control(mesh.loop_, mesh.self_.spec,
                {mesh.self_.index, worker, mesh.self_.incarnation, true},
                mesh.PeerEvents(worker, true)) {
    data.SetWanted(!mesh.self_.dials_lazily);
  }

  Link& link(bool is_control) { return is_control ? control : data; }

  Link data;
  Link control;
  Contact contact;
};

Mesh::Mesh(EventLoop& loop, const Identity& self, Routes routes,
           const cluster::Credentials& credentials)
    : loop_(loop),
      self_(self),
      routes_(std::move(routes)),
      credentials_(credentials),
      peers_(self_.spec.workers.size()),
      resolver_(loop, self_.spec,
                {self_.index, kResolverIndex, self_.incarnation},
                ResolverEvents()),
      acceptor_(self_.spec, self_.index, std::bind_front(&Mesh::Admit, this)) {}

Mesh::~Mesh() = default;

void Mesh::Start(Node& owner) {
  node_ = &owner;
  if (!self_.spec.elects_resolver())
    resolver_.Dial({{routes_.resolver}, kRegisterMethod}, credentials_);
  for (int worker = 0; std::cmp_less(worker, peers_.size()); ++worker) {
    if (worker == self_.index) continue;
    peers_[worker] = std::make_shared<Peer>(*this, worker);
    if (routes_.contact.addresses.empty()) Dial(worker);
  }
}

void Mesh::Follow(const Contact& holder) {
  const bool is_own = holder.worker == self_.index;
  if (!is_own) peers_[holder.worker]->contact = holder;
  resolver_.Redial(
      {CandidatesOf(is_own ? kResolverIndex : holder.worker), kRegisterMethod},
      credentials_);
}

std::vector<cluster::Address> Mesh::CandidatesOf(int daemon) const {
  if (daemon == kResolverIndex) return {routes_.resolver};
  const std::vector<cluster::WorkerSpec>& workers = self_.spec.workers;
  cluster::Address listed = workers[daemon].address;
  if (!routes_.first_host.empty() && listed.host == workers[0].address.host) {
    listed.host = routes_.first_host;
  }
  if (daemon == self_.index) return {listed};
  return peers_[daemon]->contact.Candidates(listed, routes_.contact);
}

void Mesh::Dial(int worker) {
  if (worker > self_.index) return;
  // The resolver's link shows any fault in this worker's own credentials.
  const Dialer::Target target = {
      .candidates = CandidatesOf(worker),
      .method = kLinkMethod,
      .explains_credentials = [this] { return resolver_.up(); }};
  peers_[worker]->data.Dial(target, credentials_);
  peers_[worker]->control.Dial(target, credentials_);
}

bool Mesh::OnContacts(const collectives::Bytes& message) {
  const std::vector<Contact> contacts =
      DecodeContacts(message, static_cast<int>(peers_.size()));
  for (const Contact& contact : contacts) {
    if (contact.worker == self_.index) continue;
    peers_[contact.worker]->contact = contact;
    Dial(contact.worker);
  }
  return !contacts.empty();
}

// The resolver has just heard from a view's workers, and Attendance gives those
// whose links were lost little time to connect again.
void Mesh::OnAnnouncement(const cluster::Announcement& news) {
  node_->OnAnnouncement(news, loop_.now());
  const auto* view = std::get_if<std::shared_ptr<const cluster::View>>(&news);
  if (view == nullptr) return;
  for (const cluster::Member& member : (*view)->members) {
    if (member.worker == self_.index) continue;
    peers_[member.worker]->data.Hurry();
    peers_[member.worker]->control.Hurry();
  }
}

// A data link that is only slow is not to be taken for stalled.
void Mesh::NoteSlowData() {
  if (loop_.now() < next_sample_) return;
  std::optional<TcpActivity> activity;
  for (int worker = 0; std::cmp_less(worker, peers_.size()); ++worker) {
    if (!node_->peers().IsDataLate(worker) || !peers_[worker]->data.up())
      continue;
    if (!activity) activity = TcpActivity::Sample();
    if (const auto silence = peers_[worker]->data.SilenceIn(*activity)) {
      node_->OnDataBytes(worker, *silence);
    }
  }
  if (activity) {
    next_sample_ = loop_.now() + cluster::HeartbeatInterval(self_.spec) / 2;
  }
}

void Mesh::Tick() {
  NoteSlowData();
  node_->Tick(loop_.now());
  resolver_.Tick();
  for (int worker = 0; std::cmp_less(worker, peers_.size()); ++worker) {
    if (peers_[worker] == nullptr) continue;
    peers_[worker]->data.Tick(node_->peers().IsControlLate(worker));
    peers_[worker]->control.Tick();
  }
}

Link::Events Mesh::PeerEvents(int worker, bool control) {
  return {.up =
              [this, worker, control] {
                const Peer& peer = *peers_[worker];
                const bool are_both = peer.data.up() && peer.control.up();
                if (are_both &&
                    peer.data.incarnation() != peer.control.incarnation()) {
                  return Lose(worker);
                }
                if (self_.dials_lazily ? control : are_both)
                  node_->OnLinksUp(worker, peer.control.incarnation());
              },
          .message =
              [this, worker, control](const collectives::Bytes& message) {
                std::optional<collectives::Frame> frame = DecodeFrame(message);
                if (!frame) return false;
                node_->OnFrame(worker,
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
  return {.up =
              [this] {
                resolver_.Send(EncodeContacts({routes_.contact}));
                node_->OnResolverUp();
              },
          .message =
              [this](const collectives::Bytes& message) {
                const std::optional<cluster::Announcement> news =
                    DecodeAnnouncement(message, self_.spec);
                if (!news) return OnContacts(message);
                OnAnnouncement(*news);
                return true;
              },
          .down =
              [this](absl::string_view refusal) {
                node_->OnResolverDown(refusal);
              }};
}

absl::Status Mesh::Admit(const Hello& hello, Stream& stream) {
  if (hello.from <= self_.index) {
    return absl::FailedPreconditionError(
        "Only workers later in the cluster file may dial this one.");
  }
  Peer& peer = *peers_[hello.from];
  for (const Link* link : {&peer.data, &peer.control}) {
    if (link->up() && link->incarnation() > hello.incarnation) {
      return RefuseOldIncarnation(self_.spec, hello.from);
    }
  }
  // The other side has seen the old link close, or has restarted.
  Link& link = peer.link(hello.control);
  const Link& other = peer.link(!hello.control);
  // A daemon that wakes finds dials that have long been given up.
  if (other.Follows(hello) || link.IsLaterAttempt(hello))
    return absl::UnavailableError("it came too late");
  if (link.up() || other.Precedes(hello)) Lose(hello.from);
  link.Adopt(std::move(stream), hello);
  return absl::OkStatus();
}

void Mesh::Lose(int worker) {
  ResetLinks(worker);
  node_->OnLinksDown(worker, loop_.now());
}

void Mesh::Send(collectives::WorkerId worker, collectives::Frame frame) {
  Peer& peer = *peers_[ToInt(worker)];
  WireMessage message = EncodeFrame(frame);
  ++traffic_.frames;
  traffic_.tensor_bytes += message.data.size();
  peer.link(frame.on_control_link()).Send(std::move(message), frame.job);
}

void Mesh::Log(absl::string_view message) { LogInfo(message); }

void Mesh::ResetLinks(int worker) {
  peers_[worker]->data.SetWanted(!self_.dials_lazily);
  for (Link* link : {&peers_[worker]->data, &peers_[worker]->control}) {
    link->Reset();
    link->NextRound();
  }
}

void Mesh::DialData(int worker) {
  Link& link = peers_[worker]->data;
  link.SetWanted(true);
  // Not from here, as a dial that fails at once would call back into the node.
  loop_.Post([alive = std::weak_ptr(peers_[worker]), &link] {
    if (!alive.expired()) link.Tick();
  });
}

void Mesh::DropWaiting(int worker, uint64_t job) {
  peers_[worker]->data.DropWaiting(job);
  peers_[worker]->control.DropWaiting(job);
}

void Mesh::SendReport(const cluster::Report& report) {
  resolver_.Send(EncodeReport(report));
}

}  // namespace muster::server
