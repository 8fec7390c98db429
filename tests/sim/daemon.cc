#include "tests/sim/daemon.h"

#include <utility>
#include <variant>

namespace muster::sim {

Daemon::Daemon(const Scenario& scenario, Wire& wire, Etcd& etcd, Audits& audits,
               int host, uint64_t incarnation)
    : scenario_(scenario),
      wire_(wire),
      etcd_(etcd),
      timeline_(wire.timeline()),
      audits_(audits),
      host_(host) {
  const auto hello = [&](Channel channel) {
    return Hello{host, channel, incarnation};
  };
  if (host < scenario.workers()) {
    server::Identity self = {scenario.Spec(), host, incarnation,
                             scenario.devices[host] * scenario.jobs()};
    self.dials_lazily |= scenario.lazy_links;
    // So that windows differ within a group.
    if (host % 2 == 1) self.shared_cores = 1;
    node_.emplace(std::move(self), static_cast<server::Network&>(*this));
    to_resolver_.emplace(wire, *this, hello(Channel::kToResolver),
                         scenario.resolver_host(), /*dials=*/!scenario.etcd);
    for (int peer = 0; peer < scenario.workers(); ++peer) {
      data_.emplace_back(wire, *this, hello(Channel::kData), peer, peer < host);
      data_.back().SetWanted(!is_lazy());
      control_.emplace_back(wire, *this, hello(Channel::kControl), peer,
                            peer < host);
    }
  }
  if (!scenario.etcd && host == scenario.resolver_host())
    StartResolver(incarnation);
  if (scenario.etcd && node_) {
    election_.emplace(node_->self().spec, host, incarnation,
                      static_cast<cluster::Election::Host&>(*this));
  }
  wire.Listen(host, *this);
  timeline_.Trace("h", host, " starts");
  KeepTicking();
}

cluster::Resolver& Daemon::StartResolver(uint64_t incarnation) {
  for (int peer = 0; peer < scenario_.workers(); ++peer) {
    from_resolver_.emplace_back(
        wire_, *this, Hello{host_, Channel::kFromResolver, incarnation}, peer,
        /*dials=*/false);
  }
  return resolver_.emplace(scenario_.Spec(), incarnation,
                           static_cast<cluster::Resolver::Outbox&>(*this));
}

void Daemon::Ask(const cluster::StoreRequest& request) {
  etcd_.Ask(host_, node_->self().incarnation, process_, request,
            [this](const auto& reply) { election_->OnReply(reply); });
}

cluster::Resolver& Daemon::Lead(const cluster::StoreRequest::Views& stored) {
  timeline_.Trace("h", host_, " takes office");
  audits_[0].Count(stored.empty() ? &Tally::first_elections
                                  : &Tally::failovers);
  StartResolver(absl::ToUnixMicros(now())).UseStore(*election_, stored);
  return *resolver_;
}

void Daemon::StepDown() {
  timeline_.Trace("h", host_, " steps down");
  if (!stop_by_) audits_[0].Count(&Tally::depositions);
  for (Link& link : from_resolver_) link.Reset();
  from_resolver_.clear();
  resolver_.reset();
}

void Daemon::Follow(int worker) {
  node_->resolver().OnElected(worker);
  to_resolver_->Redial(worker);
}

void Daemon::KeepTicking() {
  Tick();
  timeline_.After(server::kTick + timeline_.Delay(), &process_,
                  [this] { KeepTicking(); });
}

void Daemon::Tick() {
  if (node_) {
    node_->Tick(now());
    to_resolver_->Tick();
    for (Link& link : data_)
      link.Tick(node_->peers().IsControlLate(link.peer()));
    for (Link& link : control_) link.Tick();
    if (node_->in_call() || stop_by_) Wake();
  }
  if (election_) {
    election_->Tick(now(), node_->resolver().is_served());
    node_->resolver().SetOwnStoreFault(election_->fault());
  }
  if (resolver_) resolver_->Tick(now());
}

void Daemon::Wake() {
  if (!node_ || std::exchange(awake_, true)) return;
  timeline_.Soon(&process_, [this] { Turn(); });
}

void Daemon::Turn() {
  awake_ = false;
  if (node_->Advance(now())) Wake();
  if (scenario_.fragile && !stop_by_) return wire_.CountAsArrival();
  if (!stop_by_ || (!node_->MayExit() && now() < *stop_by_)) return;
  timeline_.Trace("h", host_, " exits");
  if (election_) election_->Resign();
  for (Audit& audit : audits_) audit.OnExit(host_, node_->MayExit());
  Crash();
}

void Daemon::Thaw() {
  timeline_.Thaw(process_);
  if (process_.alive && !process_.frozen()) Tick();
}

void Daemon::Crash() {
  process_.alive = false;
  if (to_resolver_) to_resolver_->Reset();
  for (std::deque<Link>* links : {&data_, &control_, &from_resolver_}) {
    for (Link& link : *links) link.Reset();
  }
}

void Daemon::Stop() {
  stop_by_ = now() + server::kGoodbyeTimeout;
  node_->SayGoodbye();
  Wake();
}

bool Daemon::Admit(const Hello& hello, Socket& socket) {
  const auto is_newer = [&](const Link& link) {
    return link.up() && link.incarnation() > hello.incarnation;
  };
  if (hello.channel == Channel::kToResolver) {
    if (!resolver_) return false;
    Link& link = from_resolver_[hello.from];
    if (is_newer(link)) return false;
    if (link.up()) {
      link.Reset();
      resolver_->OnDisconnect(hello.from, now());
    }
    link.Adopt(socket, hello);
    return true;
  }
  if (is_newer(data_[hello.from]) || is_newer(control_[hello.from])) {
    return false;
  }
  Link& link = (hello.channel == Channel::kData ? data_ : control_)[hello.from];
  const Link& other =
      (hello.channel == Channel::kData ? control_ : data_)[hello.from];
  if (other.Follows(hello) || link.IsLaterAttempt(hello)) return false;
  if (link.up() || other.Precedes(hello)) Lose(hello.from);
  link.Adopt(socket, hello);
  return true;
}

void Daemon::OnUp(Link& link) {
  if (link.channel() == Channel::kFromResolver) return;
  if (link.channel() == Channel::kToResolver) return node_->OnResolverUp();
  const int peer = link.peer();
  const bool are_both = data_[peer].up() && control_[peer].up();
  if (are_both && data_[peer].incarnation() != control_[peer].incarnation()) {
    return Lose(peer);
  }
  if (!(is_lazy() ? link.channel() == Channel::kControl : are_both)) return;
  for (Audit& audit : audits_) audit.OnLinked(host_, peer);
  node_->OnLinksUp(peer, link.incarnation());
}

void Daemon::OnMessage(Link& link, Message message) {
  const Tap& tap = scenario_.tap;
  if (auto* frame = std::get_if<collectives::Frame>(&message)) {
    const auto job = node_->jobs().find(frame->job);
    const cluster::View* view = job != node_->jobs().end()
                                    ? job->second.membership().view().get()
                                    : nullptr;
    if (tap.frame && !tap.frame(link.peer(), view, *frame)) return;
    node_->OnFrame(link.peer(), link.incarnation(), std::move(*frame), now());
  } else if (auto* report = std::get_if<cluster::Report>(&message)) {
    audits_[0].ExpectOk(Validate(*report, link.peer(), audits_[0].spec()));
    resolver_->OnReport(link.peer(), std::move(*report), now());
  } else if (const auto& news = std::get<cluster::Announcement>(message);
             news.index() == 0) {
    OnView(*std::get<0>(news));
  } else {
    node_->OnAnnouncement(news, now());
  }
  Wake();
}

void Daemon::OnView(const cluster::View& sent) {
  auto view = std::make_shared<cluster::View>(sent);
  Audit& audit = AuditOf(sent);
  audit.ExpectOk(Validate(sent, audit.spec()));
  if (scenario_.tap.view) scenario_.tap.view(host_, *view);
  audit.OnGrant(view);
  audit.OnHeard(*view, process_);
  node_->OnAnnouncement(std::move(view), now());
}

Audit& Daemon::AuditOf(const cluster::View& view) {
  int job = 0;
  while (scenario_.NameOf(job) != view.job) ++job;
  return audits_[job];
}

void Daemon::OnDown(Link& link) {
  if (link.channel() == Channel::kFromResolver) {
    resolver_->OnDisconnect(link.peer(), now());
  } else if (link.channel() == Channel::kToResolver) {
    node_->OnResolverDown();
  } else {
    if (!data_[link.peer()].up() && !control_[link.peer()].up()) {
      for (Audit& audit : audits_) audit.OnHalfLinkDown(link.peer());
    }
    Lose(link.peer());
  }
}

void Daemon::Lose(int worker) {
  ResetLinks(worker);
  node_->OnLinksDown(worker, now());
  Wake();
}

void Daemon::Send(collectives::WorkerId id, collectives::Frame frame) {
  const int worker = ToInt(id);
  Link& link = (frame.on_control_link() ? control_ : data_)[worker];
  link.Send(std::move(frame));
}

void Daemon::Log(absl::string_view message) {
  timeline_.Trace("h", host_, " logs: ", message);
}

void Daemon::ResetLinks(int worker) {
  data_[worker].SetWanted(!is_lazy());
  for (Link* link : {&data_[worker], &control_[worker]}) {
    link->Reset();
    link->NextRound();
  }
}

void Daemon::DialData(int worker) {
  data_[worker].SetWanted(true);
  timeline_.Soon(&process_, [this, worker] { data_[worker].Tick(); });
}

void Daemon::DropWaiting(int worker, uint64_t job) {
  data_[worker].DropWaiting(job);
  control_[worker].DropWaiting(job);
}

void Daemon::SendReport(const cluster::Report& report) {
  to_resolver_->Send(report);
}

void Daemon::Announce(int worker, cluster::Announcement news) {
  if (const auto* view = std::get_if<0>(&news)) AuditOf(**view).OnGrant(*view);
  from_resolver_[worker].Send(std::move(news));
}

}  // namespace muster::sim
